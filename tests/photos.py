"""Stand-ins for a photograph and its mask."""

import numpy as np
from PIL import Image


def photo(width, height):
    noise = np.random.default_rng(0).integers(0, 256, (30, 40, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BILINEAR)


def box_mask(size, box):
    mask = Image.new("L", size)
    mask.paste(255, box)
    return mask


def changed(picture, source):
    """bool [H, W]"""
    assert picture.size == source.size
    return (np.asarray(picture) != np.asarray(source)).any(axis=2)
