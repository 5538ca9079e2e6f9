"""Any ordinary picture, as the upright 8-bit sRGB that a viewer shows."""

import contextlib
import io
import logging
import os
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from emu_gen.errors import InputError
from emu_gen.io import files, values
from emu_gen.sizes import Grid

log = logging.getLogger("emu_gen")

Source: TypeAlias = str | Path | bytes | Image.Image

MAX_PIXELS = 200_000_000
_MAX_BYTES = 2048 * files.MIB  # 200 megapixels of uncompressed 16-bit RGBA fit
# A list of what may be read, because Pillow hands some other formats, such as EPS, to a program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF")
_RARE_FORMATS = ("JPEG2000", "ICO", "PPM", "PSD", "QOI", "TGA")
_PNG_START = b"\x89PNG\r\n\x1a\n"
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_pillow_settings = threading.RLock()


def open_picture(source: Source) -> Image.Image:
    """A new RGB image. Its `info` keeps our settings, and nothing that was applied to it."""
    name = name_of(source)
    with opened(source) as image:
        image.load()
        # Phones store a depth or gain map as a JPEG's second frame.
        if image.format != "MPO" and image.tell() == 0 and _has_more_frames(image):
            log.warning("%s has several frames. The first is used.", name)
        picture = _upright(_to_rgb(image, name), image)
        picture.info = {k: v for k, v in image.info.items() if k in ("emu-gen", "parameters")}
        picture.filename = name  # type: ignore[attr-defined]  # for later notes about it
        return picture


def to_pixels(picture: Image.Image, grid: Grid, stride: int) -> np.ndarray:
    """uint8 [rows * stride, columns * stride, 3], from what `open_picture` returns."""
    return np.array(picture.resize(grid.pixels(stride), Image.Resampling.BICUBIC))


def name_of(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return str(getattr(source, "filename", None) or "the picture")


@contextlib.contextmanager
def opened(source: Source) -> Iterator[Image.Image]:
    """The picture with its size checked and its pixels not yet read. Faults become our error."""
    name = name_of(source)
    if isinstance(source, str | os.PathLike):
        source = files.read_bytes(values.path(source), _MAX_BYTES)
    limit = f"the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down."
    try:
        with _own_pixel_limit():
            image = source if isinstance(source, Image.Image) else _identify(source, name)
            if image.width * image.height > MAX_PIXELS:
                raise InputError(f"{name} is {image.width}×{image.height}, above {limit}")
            if not image.width or not image.height:
                raise InputError(f"{name} has no pixels")
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{name} is above {limit}") from None
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        cause = " ".join(str(error).split())
        raise InputError(f"{name} is damaged or cut off ({cause}). Save it again.") from error


@contextlib.contextmanager
def _own_pixel_limit() -> Iterator[None]:
    """Pillow's limit is lower than ours, and global, so it is put back afterwards."""
    with _pillow_settings, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")  # sizes, and odd tags that it skips
        before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = before


def _identify(data: bytes, name: str) -> Image.Image:
    """By content, never by extension."""
    if data[4:8] == b"ftyp" and b"avif" not in data[8:32]:
        try:
            import pillow_heif
        except ImportError:
            raise InputError(f"{name}: reading HEIC needs `pip install pillow-heif`") from None
        pillow_heif.register_heif_opener()
    if data.startswith(_PNG_START):
        return _open_png(data, name)
    Image.init()
    formats = [known for known in _FORMATS + _RARE_FORMATS if known in Image.OPEN]
    try:
        return Image.open(io.BytesIO(data), formats=formats)
    except UnidentifiedImageError:
        raise InputError(f"{name} {_what_else(data)}") from None


def _open_png(data: bytes, name: str) -> Image.Image:
    """Pillow gives up on a whole PNG for one bad text chunk, which viewers skip."""
    try:
        return Image.open(io.BytesIO(data), formats=["PNG"])
    except (OSError, ValueError):
        kept, at = [_PNG_START], len(_PNG_START)
        while at < len(data):
            end = at + 12 + int.from_bytes(data[at : at + 4], "big")  # length, type, data, CRC
            if data[at + 4 : at + 8] not in (b"tEXt", b"zTXt", b"iTXt"):
                kept.append(data[at:end])
            at = end
    try:
        image = Image.open(io.BytesIO(b"".join(kept)), formats=["PNG"])
    except UnidentifiedImageError:
        raise OSError("a broken PNG header") from None
    log.warning("%s has damaged metadata, which is ignored.", name)
    return image


def _what_else(data: bytes) -> str:
    start = data[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not data:
        return "is empty. Save it again."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the picture. Run `git lfs pull`."
    if start.startswith((b"<!doctype html", b"<html")):
        return "is a web page, not a picture. Save the picture itself."
    if start.startswith((b"%pdf", b"%!ps", b"\xc5\xd0\xd3\xc6")) or b"<svg" in start:
        return "is a PDF, EPS or SVG drawing. Export it as PNG."
    return "is damaged, or is no picture. PNG, JPEG, WebP, GIF, TIFF, BMP, AVIF and HEIC are read."


def _has_more_frames(image: Image.Image) -> bool:
    try:
        return bool(getattr(image, "is_animated", False))
    except Exception:  # a damaged second frame does not spoil the first
        return True


def _to_rgb(image: Image.Image, name: str) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_8_bits(image)
    if image.mode == "La":
        image = image.convert("LA")
    grey, alpha = image.mode in ("1", "L", "LA"), None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode != "CMYK":
        image = image.convert("L" if grey else "RGB")
    picture = _to_srgb(image, profile, name) if profile else image.convert("RGB")
    if alpha is None:
        return picture
    return Image.composite(picture, Image.new("RGB", picture.size, "white"), alpha)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    levels = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        white = 65535.0
    else:  # 32-bit values state no range, so take the smallest usual one that holds them
        top = float(levels.max())
        usual = (1.0, 255.0, 65535.0) if image.mode == "F" else (255.0, 65535.0)
        white = next((level for level in usual if top < 1.5 * level), max(top, 2.0**31))
    grey = Image.fromarray(np.rint(levels * (255 / white)).clip(0, 255).astype(np.uint8))
    if isinstance(key := image.info.get("transparency"), int):
        grey.putalpha(Image.fromarray(levels != key))
    return grey


def _to_srgb(image: Image.Image, profile: bytes, name: str) -> Image.Image:
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if (source.profile.profile_description or "").startswith("sRGB"):
            return image.convert("RGB")  # exactly the stored levels, as BAAI's code reads them
        if image.mode == "L" and source.profile.xcolor_space == "RGB ":
            image = image.convert("RGB")
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(source, srgb, image.mode, "RGB").apply(image)
    except (OSError, ValueError, ImageCms.PyCMSError):
        log.warning("%s has a colour profile that cannot be used. It is read as sRGB.", name)
        return image.convert("RGB")


def _upright(picture: Image.Image, original: Image.Image) -> Image.Image:
    """Not ImageOps.exif_transpose, which also writes the tags again and fails on odd ones."""
    try:
        turn = _UPRIGHT.get(original.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a picture with unreadable EXIF as it is stored
        turn = None
    return picture if turn is None else picture.transpose(turn)
