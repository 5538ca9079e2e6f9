"""python examples/guidance_schedule.py [MODEL [PROMPT [SIDE]]]

Lets guidance fade from the top row to the bottom one, and draws each code's entropy beside the
picture. Black is a code that was certain, and white is the least certain one.
"""

import sys

import torch
from PIL import Image

from emu_gen import Pipeline, Request

model = sys.argv[1] if len(sys.argv) > 1 else "demo"
prompt = sys.argv[2] if len(sys.argv) > 2 else "a red triangle left of a blue circle"
side = int(sys.argv[3]) if len(sys.argv) > 3 else 160 if model == "demo" else 1024
rows = side // 16  # A code covers 16×16 pixels.
entropy = torch.zeros(rows, rows)


def fading_guidance(conditional, unconditional, places):
    """Scores [codes, codebook] and each code's row and column [codes, 2] -> the new scores."""
    row, column = places.unbind(1)
    guidance = 3 - 2 * row[:, None] / rows
    scores = unconditional + guidance * (conditional - unconditional)
    # A code is sampled again until it is final, so the value that stays is the right one.
    entropy[row.cpu(), column.cpu()] = torch.special.entr(scores.softmax(1)).sum(1).cpu()
    return scores


with Pipeline.load(model) as pipeline:
    request = Request(prompt, size=(side, side), seed=1, logits_processor=fading_guidance)
    picture = pipeline.generate(request).images[0]

shades = Image.fromarray((255 * (entropy / entropy.max()).sqrt()).byte().numpy())
sheet = Image.new("RGB", (2 * picture.width, picture.height))
sheet.paste(picture)
sheet.paste(shades.resize(picture.size, Image.Resampling.NEAREST), (picture.width, 0))
sheet.save("entropy.png")
print(f"entropy.png: {entropy.mean():.2f} nats a code, and at most {entropy.max():.2f}")
