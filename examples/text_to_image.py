"""python examples/text_to_image.py [MODEL [PROMPT]]"""

import sys

import torch

from emu_gen import EmuPipeline

model = sys.argv[1] if len(sys.argv) > 1 else "demo"
prompt = sys.argv[2] if len(sys.argv) > 2 else "a red triangle left of a blue circle"

pipe = EmuPipeline.from_pretrained(model)
output = pipe(prompt, num_images_per_prompt=2, generator=torch.Generator().manual_seed(7))
for number, image in enumerate(output.images, 1):
    image.save(f"picture-{number}.png")
    print(f"picture-{number}.png")
