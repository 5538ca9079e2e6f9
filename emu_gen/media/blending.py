"""A masked edit: choosing the codes to sample, and blending the result into the source.

A mask here is a Pillow image in mode 1, white where the picture may change.
"""

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from emu_gen.media import colours
from emu_gen.sizes import Grid

_SEAM = 0.25  # the standard deviation of the blur that fades the seam's correction, in codes


def codes_to_sample(mask: Image.Image, grid: Grid) -> np.ndarray:
    """bool [rows, columns]: each code that the mask touches, and its eight neighbours.

    The neighbours are included because a code shapes the pixels beyond its own square too.
    """
    touched = _any_in_cells(_any_in_cells(np.asarray(mask), grid.rows).T, grid.columns).T
    around = np.lib.stride_tricks.sliding_window_view(np.pad(touched, 1), (3, 3))
    return np.asarray(around.any(axis=(2, 3)))


def blend(edit: Image.Image, source: Image.Image, mask: Image.Image, grid: Grid) -> Image.Image:
    """`edit`, resized, inside the mask, and exactly `source` outside it.

    Both are in the source's colour space. Only the source may have alpha or 16 bits. The seam is
    worked on at the smaller of the two sizes, so a large photograph costs little more.
    """
    if edit.width > source.width:
        edit = edit.resize(source.size, Image.Resampling.LANCZOS)
    around = colours.flattened(source)
    around.paste(0, mask=mask)  # so that a removed object cannot show through
    outside = ImageChops.invert(mask.convert("L")).resize(edit.size, Image.Resampling.BOX)
    around = around.resize(edit.size, Image.Resampling.BOX)
    edit = _hide_seam(edit, around, outside, _SEAM * edit.width / grid.columns)
    edit = colours.in_mode(edit.resize(source.size, Image.Resampling.LANCZOS), source.mode)
    result = source.copy()
    result.paste(edit, mask=mask)
    return result


def _hide_seam(
    edit: Image.Image, around: Image.Image, outside: Image.Image, sigma: float
) -> Image.Image:
    """Continues the difference between the pictures into the mask, where it soon fades out.

    `outside` is the share of each pixel that lies outside the mask, and `around` is the source
    times that share.
    """
    known = np.asarray(outside, np.float32) / 255
    # Blurred, the outside is one half at the seam, and falls to zero further in.
    nearness = np.asarray(outside.filter(ImageFilter.GaussianBlur(sigma)), np.float32)
    fade = (nearness / 127.5).clip(max=1)
    bands = []
    for new, old in zip(edit.split(), around.split(), strict=True):
        levels = np.array(new, np.float32)
        levels += fade * _fill(np.asarray(old) - levels * known, known)
        bands.append(Image.fromarray(np.rint(levels).clip(0, 255).astype(np.uint8)))
    return Image.merge(edit.mode, bands)


def _any_in_cells(flags: np.ndarray, cells: int) -> np.ndarray:
    """bool [N, M] -> [cells, M]. A row on the border between two cells counts for both."""
    rows = len(flags)
    spans = (slice(at * rows // cells, -(-(at + 1) * rows // cells)) for at in range(cells))
    return np.stack([flags[span].any(axis=0) for span in spans])


def _fill(weighted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Continues values smoothly into the places whose weight is under 1 (pull-push interpolation).

    Both are float32 [H, W], and `weighted` holds each value times its weight.
    """
    if weights.min() >= 1 or weights.size == 1:
        return np.asarray(weighted / np.maximum(weights, 1e-6))
    sums, counts = (4 * np.asarray(Image.fromarray(one).reduce(2)) for one in (weighted, weights))
    coarse = _fill(sums / np.maximum(counts, 1), np.minimum(counts, 1))
    height, width = weights.shape
    enlarged = Image.fromarray(coarse).resize(
        (width, height), Image.Resampling.BILINEAR, (0, 0, width / 2, height / 2)
    )
    return np.asarray(weighted + (1 - weights) * np.asarray(enlarged))
