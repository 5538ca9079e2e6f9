"""Reading a mask, as a Pillow image in mode 1 that is white where the picture may change."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageChops

from emu_gen.errors import OptionError
from emu_gen.media import colours
from emu_gen.media.pictures import (
    PictureError,
    PictureInput,
    TakesNotes,
    ignore,
    name_of,
    open_picture,
    opened,
    upright,
)
from emu_gen.messages import Message, Option, Part

UNNAMED = "the mask"
_SHAPE_TOLERANCE = 0.01  # of width / height
_COLOURED = 96  # levels between a pixel's channels, above which it is no shade of grey
# A copy of the source may be resized, compressed or without its colour profile. At this size, its
# levels still differ by no more than these two figures.
_COMPARED_SIDE, _MEAN_DIFFERENCE, _LARGEST_DIFFERENCE = 128, 12, 64
_FLAT = 16  # levels that strokes in one colour may span

_HAS_TRANSPARENCY = Message(
    "has transparency, so it can be read in several ways. Say what may change: ",
    *(Option("mask_mode", "painted"), " for what is not transparent, "),
    *(Option("mask_mode", "white"), " for the white part, or "),
    *(Option("mask_mode", "alpha"), " for the transparent part."),
)
_HAS_COLOURS = Message(
    "is in colours, so it is unclear what may change. Make that part white and the rest black, "
    "or give ",
    *(Option("mask_mode", "white"), " for the bright part."),
)


class MaskError(OptionError):
    """`fault` is the cause without the name, for a caller that knows the mask by another."""

    def __init__(self, name: str, fault: Part) -> None:
        super().__init__("mask", f"{name} ", fault)
        self.args = name, fault
        self.name, self.fault = name, Message(fault)


def read_mask(
    file: PictureInput,
    source: Image.Image,
    mode: str | None = None,
    *,
    name: str | None = None,
    note: TakesNotes = ignore,
) -> Image.Image:
    """The mask for `source`, an upright picture, at its size. `mode` is a request's `mask_mode`.

    Without a mode, two kinds of mask are clear: one in shades of grey, whose white part may change,
    and a copy of the source with a transparent hole. Any other is refused.
    """
    name = name or name_of(file, UNNAMED)
    with _loaded(file, name, note) as image:
        opacity = _opacity(image)
        if mode in ("alpha", "painted") and opacity is None:
            raise MaskError(
                name,
                Message("has no transparent part, which ", Option("mask_mode", mode), " needs."),
            )
        shown = _shown(image, name, note)
    _check_shape(shown.size, source.size, name)
    if mode is None and opacity is not None:
        if not _is_copy(shown, opacity, source):
            raise MaskError(name, _HAS_TRANSPARENCY)
        mode = "alpha"
    elif mode is None and _has_colours(shown):
        raise MaskError(name, _HAS_COLOURS)
    mask = _changeable(shown, opacity, mode or "white")
    mask = mask.resize(source.size, Image.Resampling.NEAREST)
    if mask.getbbox() is None:
        remedy = "Paint the part that may change" + ("." if mode == "painted" else " white.")
        raise MaskError(name, f"is empty. {remedy}")
    mask.info = {}
    return mask


def openai_mode(file: PictureInput, name: str = UNNAMED) -> str:
    """The mode by OpenAI's rule: the transparent part may change, if the mask has one."""
    with _loaded(file, name, ignore) as image:
        return "white" if _opacity(image) is None else "alpha"


def mask_bytes(mask: Image.Image) -> bytes:
    """A small PNG, which `read_mask` reads back exactly."""
    mask.save(out := io.BytesIO(), "PNG")
    return out.getvalue()


@contextlib.contextmanager
def _loaded(file: PictureInput, name: str, note: TakesNotes) -> Iterator[Image.Image]:
    try:
        with opened(file, name, note) as image:
            image.load()
            yield image
    except PictureError as error:
        raise MaskError(name, error.fault) from None


def _opacity(image: Image.Image) -> Image.Image | None:
    """Upright, in mode L. None unless a pixel is more than half transparent."""
    opacity = colours.alpha(image)
    return None if opacity is None or np.asarray(opacity).min() >= 128 else upright(opacity, image)


def _shown(image: Image.Image, name: str, note: TakesNotes) -> Image.Image:
    """Upright and in 8 bits. A grey mask, which is the usual kind, needs no copy in RGB."""
    if image.mode in ("1", "L"):
        return upright(image.convert("L"), image)
    if image.mode.startswith("I;16") and (levels := np.asarray(image)).max() == 1:
        return upright(Image.fromarray(levels.astype(np.uint8)), image)  # Scaling would lose it.
    return open_picture(image, name=name, note=note)


def _changeable(shown: Image.Image, opacity: Image.Image | None, mode: str) -> Image.Image:
    if opacity is None:
        levels = np.asarray(shown.convert("L"))
        return Image.fromarray(levels >= (1 if levels.max() == 1 else 128))  # 0 and 1, or to 255
    opaque = np.asarray(opacity)
    if mode == "painted":  # A brush may be translucent.
        return Image.fromarray(opaque > opaque.max() // 2)
    if mode == "alpha":
        return Image.fromarray(opaque < 128)
    return Image.fromarray((opaque >= 128) & (np.asarray(shown.convert("L")) >= 128))


def _has_colours(shown: Image.Image) -> bool:
    if shown.mode == "L":
        return False
    red, green, blue = shown.split()
    pairs = (red, green), (green, blue), (blue, red)
    return any(np.asarray(ImageChops.difference(*pair)).max() > _COLOURED for pair in pairs)


def _is_copy(shown: Image.Image, opacity: Image.Image, source: Image.Image) -> bool:
    """Whether the part of a mask that is not transparent shows the source."""
    width, height = (
        max(1, min(_COMPARED_SIDE, own // 4, other // 4))
        for own, other in zip(shown.size, source.size, strict=True)
    )

    def reduced(image: Image.Image) -> np.ndarray:
        small = image.resize((width, height), Image.Resampling.BOX)
        return np.asarray(small.convert("RGB"), np.int16)

    opaque = reduced(opacity)[..., 0] >= 250
    copied, original = reduced(shown)[opaque], reduced(source)[opaque]  # [pixels, 3]
    # Strokes can match too, where they have the colour of what they cover.
    if not opaque.any() or (np.ptp(copied, axis=0).max() <= _FLAT and opaque.mean() < 0.5):
        return False
    difference = np.abs(copied - original)
    return bool(difference.mean() <= _MEAN_DIFFERENCE and difference.max() <= _LARGEST_DIFFERENCE)


def _check_shape(size: tuple[int, int], wanted: tuple[int, int], name: str) -> None:
    if not _same_shape(size, wanted):
        turned = _same_shape(size[::-1], wanted)
        raise MaskError(
            name,
            f"is {size[0]}×{size[1]}, which is another shape than the first reference's "
            f"{wanted[0]}×{wanted[1]}. "
            + ("Turn it as the reference is shown." if turned else "Draw it over the reference."),
        )


def _same_shape(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """A small copy may be off by the pixel to which its sides were rounded."""
    low, high = sorted(width / height for width, height in (first, second))
    return high / low - 1 <= max(_SHAPE_TOLERANCE, 1 / min(*first, *second))
