"""Between a picture's stored values and 8-bit sRGB: bit depth, colour profile and transparency."""

import io
import itertools
from functools import cached_property

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageCms

_SRGB_TOLERANCE = 3  # levels by which the common sRGB profiles differ, through rounding
_WHITE_IS_ZERO, _SIGNED = 0, 2  # values of TIFF's PhotometricInterpretation and SampleFormat


class ColourConverter:
    """Converts one loaded picture, or any crop of it, so that a large one can go in parts."""

    def __init__(self, image: Image.Image) -> None:
        self.has_bad_profile = False
        self._range = _black_and_white(image) if image.mode[0] in "IF" else None
        grey = self._range is not None or image.mode in ("1", "L", "LA", "La")
        self._mode = "L" if grey else "CMYK" if image.mode == "CMYK" else "RGB"
        self._is_lab = image.mode == "LAB"
        self._transform = None
        self.profile: bytes | None = None  # if it can be used
        if profile := image.info.get("icc_profile"):
            try:
                self._transform, self.profile = _transform_to_srgb(profile, self._mode), profile
            except (OSError, ValueError, ImageCms.PyCMSError):
                self.has_bad_profile = True

    def to_rgb(self, part: Image.Image) -> Image.Image:
        """A new image, with what was transparent laid on white."""
        opacity = alpha(part)
        if self._range is not None:
            part = _rescaled(part, *self._range, np.uint8)
        elif opacity is not None:
            part = _with_alpha_channel(part)
        if self._transform is None:
            picture = part.convert("RGB")
        else:
            picture = self._transform.apply(part.convert(self._transform.input_mode))
        if opacity is None:
            return picture
        return Image.composite(picture, Image.new("RGB", picture.size, "white"), opacity)

    @property
    def is_reversible(self) -> bool:
        """Whether `from_rgb` works. A scanner's profile may only say how to read colours."""
        return not self._is_lab and (self._transform is None or self._reverse is not None)

    @cached_property
    def _reverse(self) -> ImageCms.ImageCmsTransform | None:
        if self._transform is None or self.profile is None:
            return None
        srgb, own = ImageCms.createProfile("sRGB"), io.BytesIO(self.profile)
        try:
            return ImageCms.buildTransform(srgb, own, "RGB", self._transform.input_mode)
        except ImageCms.PyCMSError:
            return None

    def from_rgb(self, picture: Image.Image) -> Image.Image:
        """An sRGB picture in this one's colour space: 8-bit L, RGB or CMYK."""
        return (self._reverse.apply(picture) if self._reverse else picture).convert(self._mode)

    def is_plain(self, image: Image.Image) -> bool:
        """Whether `own_values` would give the same as `to_rgb`."""
        return self._mode == "RGB" and self._transform is None and not image.has_transparency_data

    def own_values(self, image: Image.Image) -> Image.Image:
        """A new image in the same colour space, in mode L, LA, I;16, RGB, RGBA or CMYK."""
        opacity = alpha(image)
        if self._range is not None:  # Pillow has no mode for 16 bits with alpha.
            own = _rescaled(image, *self._range, np.uint16 if opacity is None else np.uint8)
        else:
            own = (image if opacity is None else _with_alpha_channel(image)).convert(self._mode)
        if opacity is not None:
            own.putalpha(opacity)
        return own


def to_srgb(image: Image.Image) -> Image.Image:
    """A result as a viewer shows it on white, for a use that knows nothing but 8-bit sRGB."""
    colours = ColourConverter(image)
    return image if image.mode == "RGB" and colours.is_plain(image) else colours.to_rgb(image)


def flattened(image: Image.Image) -> Image.Image:
    """A copy of what `own_values` gives, in 8 bits and on white. Its colour space stays."""
    if image.mode == "I;16":
        flat = _rescaled(image, 0, 65535, np.uint8)
    elif image.mode in ("LA", "RGBA"):
        flat = Image.new(image.mode[:-1], image.size, "white")
        flat.paste(image, mask=image)
    else:
        flat = image.copy()
    flat.info = dict(image.info)
    return flat


def in_mode(flat: Image.Image, mode: str) -> Image.Image:
    """The reverse of `flattened`. The result is opaque."""
    if mode == "I;16":
        return _rescaled(flat, 0, 255, np.uint16)
    return flat if flat.mode == mode else flat.convert(mode)


def alpha(image: Image.Image) -> Image.Image | None:
    """The opacity in mode L, however the picture stores it. None if it stores none."""
    if not image.has_transparency_data:
        return None
    if image.mode[0] in "IF":
        return Image.fromarray(np.asarray(image) != image.info["transparency"]).convert("L")
    return _with_alpha_channel(image).getchannel("A")


def _with_alpha_channel(image: Image.Image) -> Image.Image:
    if image.mode in ("LA", "RGBA"):
        return image
    return image.convert("LA" if image.mode == "La" else "RGBA")


def _black_and_white(image: Image.Image) -> tuple[float, float]:
    """The values that stand for black and for white, in a grey picture of more than 8 bits."""
    tags = getattr(image, "tag_v2", {})  # TIFF's
    bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        top = 2.0**bits - 1
    elif bits == 16 and tags.get(ExifTags.Base.SampleFormat) == (_SIGNED,):
        top = 2.0**15 - 1
    else:  # 32-bit values state no range, so take the smallest usual one that holds them
        levels = np.asarray(image)
        largest = float(levels.max(where=np.isfinite(levels), initial=0))
        usual = (1.0, 255.0, 65535.0) if image.mode == "F" else (255.0, 65535.0)
        top = next((level for level in usual if largest < 1.5 * level), max(largest, 2.0**31))
    inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    return (top, 0.0) if inverted else (0.0, top)


def _rescaled(
    image: Image.Image, black: float, white: float, kind: type[np.uint8 | np.uint16]
) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    top = np.iinfo(kind).max
    levels = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    levels = np.rint((levels - black) * (top / (white - black)))
    return Image.fromarray(levels.clip(0, top).astype(kind))


def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that behaves as sRGB, so that levels stay exactly as BAAI's code reads
    them. The name proves nothing: linear profiles are called sRGB too."""
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    if mode == "L" and source.profile.xcolor_space == "RGB ":
        mode = "RGB"
    transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    lattice = bytes(itertools.chain(*itertools.product(range(0, 256, 17), repeat=3)))
    sample = Image.frombytes("RGB", (len(lattice) // 3, 1), lattice).convert(mode)
    change = ImageChops.difference(transform.apply(sample), sample.convert("RGB"))
    return transform if np.asarray(change).max() > _SRGB_TOLERANCE else None
