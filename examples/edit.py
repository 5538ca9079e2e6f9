"""python examples/edit.py [MODEL [PICTURE INSTRUCTION...]]"""

import sys
from pathlib import Path

from emu_gen import EmuPipeline

model = sys.argv[1] if len(sys.argv) > 1 else "demo"
image = sys.argv[2] if len(sys.argv) > 2 else Path(__file__).parents[1] / "prompts" / "shapes.png"
instructions = sys.argv[3:] or ["make the circle green", "remove the square"]

pipe = EmuPipeline.from_pretrained(model)
for number, instruction in enumerate(instructions, 1):
    # Each result carries its codes, so the next edit loses nothing to encoding it again.
    [image] = pipe(instruction, image=image, seed=number).images
    image.save(f"edit-{number}.png")
    print(f"edit-{number}.png")
