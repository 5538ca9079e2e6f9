"""Small networks and inputs for the VQ tests."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from tests.checkpoints import DATA, read_data
from vq_decoder import VQConfig

FIRST_CODE, ROW_END, IMAGE_END = 151_854, 151_846, 151_853

# Stride 4, with every kind of layer: a change of width, attention, and resampling.
LITTLE = VQConfig(
    codebook_size=64,
    embed_dim=8,
    z_channels=12,
    ch=32,
    ch_mult=(1, 1, 2),
    num_res_blocks=1,
    attn_resolutions=(16,),
    resolution=64,
)
ONE_LEVEL = replace(LITTLE, ch_mult=(1,))


def random_codes(rows, columns, batch=1, size=LITTLE.codebook_size):
    generator = torch.Generator().manual_seed(rows * 1000 + columns)
    return torch.randint(size, (batch, rows, columns), generator=generator)


def random_pixels(height, breadth, batch=1):
    generator = torch.Generator().manual_seed(height * 1000 + breadth)
    return torch.randint(256, (batch, height, breadth, 3), generator=generator, dtype=torch.uint8)


def levels_apart(first, second):
    assert first.shape == second.shape
    return int((first.int() - second.int()).abs().max())


def read_picture(name, size=None):
    picture = Image.open(DATA / "images" / name).convert("RGB")
    if size:
        picture = picture.resize(size, Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(picture))[None]


def reference_pictures():
    """(codes, pixels) for each picture that BAAI's code decoded in `runs.json`."""
    pairs = []
    for run in read_data("runs.json"):
        grids, rows = [], [[]]
        for token in run["generated_ids"]:
            if token >= FIRST_CODE:
                rows[-1].append(token - FIRST_CODE)
            elif token == ROW_END:
                rows.append([])
            elif token == IMAGE_END:
                grids.append(torch.tensor([rows]))
                rows = [[]]
        pairs += zip(grids, map(read_picture, run["pictures"]), strict=True)
    assert len(pairs) == 7
    return pairs


def assert_matches_reference(codec):
    for codes, pixels in reference_pictures():
        assert levels_apart(codec.decode(codes), pixels) <= 1
    for case in read_data("parts.json")["encode"]:
        rows, columns = len(case["codes"]), len(case["codes"][0])
        pixels = read_picture(case["picture"], (16 * columns, 16 * rows))
        assert codec.encode(pixels).tolist() == [case["codes"]]
