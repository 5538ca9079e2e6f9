"""Masks for edits: reading one, choosing the codes to sample, and blending the result in.

A mask here is a Pillow image in mode 1, white where the picture may change.
"""

import io
import logging

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from emu_gen.errors import InputError, OptionError
from emu_gen.media import colours
from emu_gen.media.pictures import Source, name_of, open_picture, opened, upright
from emu_gen.sizes import Grid

log = logging.getLogger("emu_gen")

_UNNAMED = "the mask"
_SHAPE_TOLERANCE = 0.01  # of width / height
_SEAM = 0.25  # the standard deviation of the blur that fades the seam's correction, in codes


def open_mask(source: Source) -> Image.Image:
    """If any pixel is transparent, the transparent part may change. Otherwise the white part may.

    Both are divided at 50%.
    """
    name = name_of(source, _UNNAMED)
    try:
        with opened(source, name) as image:
            image.load()
            mask = _changeable(image, name)
    except InputError as error:
        raise OptionError("mask", str(error)) from None
    mask.filename = name  # type: ignore[attr-defined]  # for later errors about it
    return mask


def read_mask(source: Source, size: tuple[int, int]) -> Image.Image:
    """The mask for an upright picture of `size`, at that size."""
    name, mask = name_of(source, _UNNAMED), open_mask(source)
    if not _same_shape(mask.size, size):
        turned = _same_shape(mask.size[::-1], size)
        raise OptionError(
            "mask",
            f"{name} is {mask.width}×{mask.height}, which is another shape than the first "
            f"reference's {size[0]}×{size[1]}. "
            + ("Turn it as the reference is shown." if turned else "Draw it over the reference."),
        )
    mask = mask.resize(size, Image.Resampling.NEAREST)
    if mask.getbbox() is None:
        raise OptionError(
            "mask", f"{name} is empty. Make the part that may change white, or transparent."
        )
    return mask


def mask_bytes(mask: Image.Image) -> bytes:
    """A small PNG, which `read_mask` reads back exactly."""
    mask.save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def codes_to_sample(mask: Image.Image, grid: Grid) -> np.ndarray:
    """bool [rows, columns]: each code that the mask touches, and its eight neighbours.

    The neighbours are included because a code shapes the pixels beyond its own square too.
    """
    touched = _any_in_cells(_any_in_cells(np.asarray(mask), grid.rows).T, grid.columns).T
    around = np.lib.stride_tricks.sliding_window_view(np.pad(touched, 1), (3, 3))
    return np.asarray(around.any(axis=(2, 3)))


def blend(edit: Image.Image, source: Image.Image, mask: Image.Image, grid: Grid) -> Image.Image:
    """`edit`, resized, inside the mask, and exactly `source` outside it.

    The seam is worked on at the smaller of the two sizes, so a large photograph costs little more.
    """
    if edit.width > source.width:
        edit = edit.resize(source.size, Image.Resampling.LANCZOS)
    result = source.copy()
    result.info = {}
    result.paste("black", mask=mask)  # so that a removed object cannot show through
    outside = ImageChops.invert(mask.convert("L")).resize(edit.size, Image.Resampling.BOX)
    around = result.resize(edit.size, Image.Resampling.BOX)
    edit = _hide_seam(edit, around, outside, _SEAM * edit.width / grid.columns)
    result.paste(edit.resize(source.size, Image.Resampling.LANCZOS), mask=mask)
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
    return Image.merge("RGB", bands)


def _changeable(image: Image.Image, name: str) -> Image.Image:
    opacity = colours.alpha(image)
    if opacity is not None and np.asarray(opacity).min() < 128:
        levels = upright(ImageChops.invert(opacity), image)
        if _is_white_strokes(image, opacity):
            log.warning(
                "%s is white on a transparent ground, so all but the white part may change. If you "
                "mean the opposite, put it on black.",
                name,
            )
    elif image.mode in ("1", "L"):  # the usual kinds, read without a copy in RGB
        levels = upright(image, image)
    else:
        levels = open_picture(image)
    mask = _divided(levels)
    mask.info = {}
    return mask


def _divided(levels: Image.Image) -> Image.Image:
    return levels.convert("L").convert("1", dither=Image.Dither.NONE)


def _is_white_strokes(image: Image.Image, opacity: Image.Image) -> bool:
    """Whether it looks like a painting program's brush layer, saved without its background."""
    if image.mode not in ("LA", "RGBA"):
        return False
    opaque = image.convert("L").histogram(_divided(opacity))
    return 0 < sum(opaque[250:]) == sum(opaque) < image.width * image.height / 2


def _same_shape(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """A small copy may be off by the pixel to which its sides were rounded."""
    low, high = sorted(width / height for width, height in (first, second))
    return high / low - 1 <= max(_SHAPE_TOLERANCE, 1 / min(*first, *second))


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
