"""Edits that keep the first reference's size and, outside a mask or a new border, its pixels."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from PIL import Image

from emu_gen.errors import OptionError
from emu_gen.media import blending
from emu_gen.media.colours import ColourConverter
from emu_gen.media.pictures import MAX_PIXELS
from emu_gen.sizes import Grid
from emu_gen.stream.parser import ImageSegment

Border = tuple[int, int, int, int]  # pixels at the left, top, right and bottom
NO_BORDER: Border = (0, 0, 0, 0)

_PADDING = 0.25  # by default, as a share of the longer side of the mask's bounding box
_LEAST_GAIN = 1.5  # in detail along a side. For less, the model had better see the whole picture.


class Box(NamedTuple):
    """In the source's pixels. It reaches beyond the source where there is a border."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> tuple[int, int]:
        return self.right - self.left, self.bottom - self.top


@dataclass(frozen=True)
class Canvas:
    """What the result takes from the first reference.

    With neither a mask nor a border, that is only its size, its profile and its metadata.
    """

    original: Image.Image  # from `open_original`
    mask: Image.Image | None = None  # of the same size, and white where it may change
    border: Border = NO_BORDER
    crop: Box | None = None  # what the model sees, if that is not all

    @property
    def is_blended(self) -> bool:
        return self.mask is not None or any(self.border)

    @property
    def frame(self) -> Box:
        """The whole result."""
        (width, height), (left, top, right, bottom) = self.original.size, self.border
        return Box(-left, -top, width + right, height + bottom)

    @property
    def size(self) -> tuple[int, int]:
        return self.frame.size

    @cached_property
    def _changeable(self) -> Image.Image:
        """The mask and the border, within what the model sees."""
        mask = Image.new("1", self.original.size) if self.mask is None else self.mask
        return _cut(mask, self.crop or self.frame, "white")

    def cropped(self, padding: int | str, area: int) -> "Canvas":
        """With the crop that a request's `mask_padding` gives. `area` is the model's."""
        if padding == "all":
            return self
        left, top, right, bottom = self._changeable.getbbox() or (0, 0, *self.size)
        sides, frame = (right - left, bottom - top), self.frame
        margin = padding if isinstance(padding, int) else round(_PADDING * max(sides))
        padded = [min(side + 2 * margin, most) for side, most in zip(sides, self.size, strict=True)]
        width, height = _grown(padded[0], padded[1], area, self.size)
        gain = math.sqrt(math.prod(self.size) / (width * height))
        if gain == 1 or (padding == "auto" and gain < _LEAST_GAIN):
            return self
        left = frame.left + max(0, min((left + right - width) // 2, self.size[0] - width))
        top = frame.top + max(0, min((top + bottom - height) // 2, self.size[1] - height))
        return replace(self, crop=Box(left, top, left + width, top + height))

    def view(self, picture: Image.Image) -> Image.Image:
        """What the model sees of the first reference. A border is white."""
        return _cut(picture, self.crop or self.frame, "white")

    def fixed_codes(self, reference: ImageSegment) -> tuple[int | None, ...]:
        """For `Rules`: the first reference's codes, with None for each that is to be sampled."""
        if not self.is_blended:
            return ()
        sampled = blending.codes_to_sample(self._changeable, reference.grid).flat
        return tuple(
            None if free else code for code, free in zip(reference.codes, sampled, strict=True)
        )

    def finish(self, decoded: Image.Image, grid: Grid) -> Image.Image:
        """The result, in the source's colour space, with what it keeps of the file in `info`."""
        original, info = self.original, dict(self.original.info)
        if self.is_blended:
            result = self._blend(ColourConverter(original).from_rgb(decoded), grid)
        else:
            if original.mode in ("RGB", "RGBA"):
                decoded = ColourConverter(original).from_rgb(decoded)
            else:  # The whole picture is new, so a grey one may be given colours.
                info.pop("icc_profile", None)
            result = decoded.resize(self.size, Image.Resampling.LANCZOS)
        result.info = info
        return result

    def _blend(self, edit: Image.Image, grid: Grid) -> Image.Image:
        original, frame, crop = self.original, self.frame, self.crop
        result = blending.blend(edit, _cut(original, crop or frame), self._changeable, grid)
        if crop is not None:
            part, result = result, _cut(original, frame) if any(self.border) else original.copy()
            result.paste(part, (crop.left - frame.left, crop.top - frame.top))
        if result.mode in ("LA", "RGBA") and result.getchannel("A").getextrema()[0] == 255:
            return result.convert(result.mode[:-1])  # as when the edit has filled a hole
        return result


def border_for(extend: Border | str | None, size: tuple[int, int]) -> Border:
    """The border that a request's `extend` gives a picture of this size."""
    width, height = size
    if isinstance(extend, str):
        across, down = map(float, extend.split(":"))
        wider = max(0, round(height * across / down) - width)
        taller = 0 if wider else max(0, round(width * down / across) - height)
        if not wider and not taller:
            raise OptionError(
                "extend", f"the picture is {width}×{height}, which is {extend} already"
            )
        extend = wider // 2, taller // 2, wider - wider // 2, taller - taller // 2
    left, top, right, bottom = border = extend or NO_BORDER
    width, height = left + width + right, top + height + bottom
    if width * height > MAX_PIXELS:
        limit = f"the limit is {MAX_PIXELS // 10**6} megapixels"
        raise OptionError("extend", f"this gives {width}×{height}, and {limit}")
    return border


def _grown(width: int, height: int, area: int, limit: tuple[int, int]) -> tuple[int, int]:
    """The squarest size that covers this one and has `area` pixels, as far as `limit` allows."""
    wanted = max(math.isqrt(area), math.ceil(area / limit[1]))
    width = min(limit[0], max(width, min(wanted, math.ceil(area / height))))
    return width, min(limit[1], max(height, math.ceil(area / width)))


def _cut(picture: Image.Image, box: Box, beyond: str | int = 0) -> Image.Image:
    """That part of the picture, with no `info`. If it is the whole, it is the picture itself."""
    if box == (0, 0, *picture.size):
        return picture
    part = Image.new(picture.mode, box.size, beyond)
    part.paste(picture, (-box.left, -box.top))
    return part
