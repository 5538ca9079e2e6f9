"""Any ordinary picture, as the upright 8-bit sRGB that a viewer shows."""

import contextlib
import io
import itertools
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from emu_gen.errors import InputError
from emu_gen.io import files, values
from emu_gen.media import raw
from emu_gen.media.colours import ColourConverter
from emu_gen.messages import Message, Part
from emu_gen.sizes import Grid

log = logging.getLogger("emu_gen")

PictureInput: TypeAlias = str | Path | bytes | Image.Image  # bytes are a file's content
TakesNotes: TypeAlias = Callable[[Message], None]

MAX_PIXELS = 200_000_000
LARGE_PICTURE = (
    4096 * 4096
)  # No sampled picture has more pixels, so a server shrinks uploads to it.
_MAX_BYTES = 2048 * files.MIB  # 200 megapixels of uncompressed 16-bit RGBA fit
# A list of what may be read, because Pillow hands some other formats, such as EPS, to a program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF")
_RARE_FORMATS = ("JPEG2000", "ICO", "PPM", "PSD", "QOI", "TGA")
_IS_RAW = "is a camera's RAW file. Develop it, and export it as PNG, TIFF or JPEG."
SETTINGS_CHUNK, MAKER_NOTE = "emu-gen", b"emu-gen\0"  # They mark our JSON in a PNG, and in EXIF.
_TILE_SIDE = 1024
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


class PictureError(InputError):
    """A picture cannot be read. `index` counts a request's references from 0.

    `fault` is the message without the name, for a caller that knows the picture by another.
    """

    def __init__(self, name: str, fault: Part, index: int | None = None) -> None:
        super().__init__(name, fault, index)
        self.name, self.fault, self.index = name, Message(fault), index

    @property
    def message(self) -> Message:
        return Message(f"{self.name} ", self.fault)


def ignore(note: Message) -> None:
    """Takes the notes of a reading that only looks at a header, or repeats an earlier one."""


def open_picture(
    source: PictureInput,
    max_pixels: int | None = None,
    *,
    name: str | None = None,
    note: TakesNotes = log.warning,
) -> Image.Image:
    """A new RGB image. Its `info` keeps our settings, and nothing that was applied to it.

    A picture above `max_pixels` is shrunk by a whole factor as it is converted, so that the only
    full-size copy is the decoder's. One picture is read at a time, across all threads.
    """
    name = name or name_of(source)
    with opened(source, name, note) as image:
        image.load()
        # Phones store a depth or gain map as a JPEG's second frame.
        if image.format != "MPO" and image.tell() == 0 and _has_more_frames(image):
            note(Message(f"{name} has several frames. The first is used."))
        colours = ColourConverter(image)
        if colours.has_bad_profile:
            note(Message(f"{name} has a colour profile that cannot be used. It is read as sRGB."))
        if max_pixels is None or image.width * image.height <= max_pixels:
            picture = colours.to_rgb(image)
        else:
            picture = _shrink(image, colours.to_rgb, max_pixels)
        picture = upright(picture, image)
        ours = {SETTINGS_CHUNK: settings_record(image), "parameters": image.info.get("parameters")}
        picture.info = {key: text for key, text in ours.items() if text is not None}
        picture.filename = name  # type: ignore[attr-defined]  # for later notes about it
        if image is not source:
            image.close()  # frees its pixels before the next thread reads a picture
        return picture


def settings_record(image: Image.Image) -> str | None:
    """The JSON of our settings, if the picture has it."""
    if image.format == "PNG":
        image.load()  # some tools move the text behind the pixels
    if SETTINGS_CHUNK in image.info:
        return str(image.info[SETTINGS_CHUNK])
    try:
        note = image.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.MakerNote)
    except Exception:  # unreadable EXIF is not ours
        return None
    is_ours = isinstance(note, bytes) and note.startswith(MAKER_NOTE)
    return note[len(MAKER_NOTE) :].decode(errors="replace") if note and is_ours else None


def check_picture(data: bytes) -> None:
    """Raises if a file's content cannot be decoded. Keeps none of its pixels."""
    with opened(data) as image, contextlib.closing(image):
        image.load()


def upright(picture: Image.Image, original: Image.Image) -> Image.Image:
    """`picture`, turned as the EXIF of `original` asks.

    ImageOps.exif_transpose would also write the tags again, and it fails on odd ones.
    """
    try:
        turn = _UPRIGHT.get(original.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a picture with unreadable EXIF as it is stored
        turn = None
    return picture if turn is None else picture.transpose(turn)


def to_pixels(picture: Image.Image, grid: Grid, stride: int) -> np.ndarray:
    """uint8 [rows * stride, columns * stride, 3], from what `open_picture` returns."""
    return np.array(picture.resize(grid.pixels(stride), Image.Resampling.BICUBIC))


def name_of(source: PictureInput, unnamed: str = "the picture") -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return str(getattr(source, "filename", None) or unnamed)


def read_file(path: str | os.PathLike[str]) -> bytes:
    return files.read_bytes(values.path(path), _MAX_BYTES)


@contextlib.contextmanager
def opened(
    source: PictureInput, name: str | None = None, note: TakesNotes = ignore
) -> Iterator[Image.Image]:
    """The picture with its size checked and its pixels not yet read. Raises only `InputError`."""
    name = name or name_of(source)
    if isinstance(source, str | os.PathLike):
        source = read_file(source)
    if not isinstance(source, bytes | Image.Image):
        kind = type(source).__name__
        raise PictureError(name, f"must be a path, bytes or a Pillow image, not {kind}")
    limit = f"the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down."
    try:
        with _own_pixel_limit():
            image = source if isinstance(source, Image.Image) else _identify(source, name, note)
            if raw.has_raw_tags(getattr(image, "tag_v2", {})):
                raise PictureError(name, _IS_RAW)
            if image.width * image.height > MAX_PIXELS:
                raise PictureError(name, f"is {image.width}×{image.height}, above {limit}")
            if not image.width or not image.height:
                raise PictureError(name, "has no pixels")
            yield image
    except Image.DecompressionBombError:
        raise PictureError(name, f"is above {limit}") from None
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        cause = " ".join(str(error).split())
        raise PictureError(name, f"is damaged or cut off ({cause}). Save it again.") from error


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


def _identify(data: bytes, name: str, note: TakesNotes) -> Image.Image:
    """The format is known from the content, never from the extension."""
    if raw.is_raw(data):
        raise PictureError(name, _IS_RAW)
    if data[4:8] == b"ftyp" and b"avif" not in data[8:32]:
        import pillow_heif

        pillow_heif.register_heif_opener()
    if data.startswith(_PNG_START):
        return _open_png(data, name, note)
    Image.init()
    formats = [known for known in _FORMATS + _RARE_FORMATS if known in Image.OPEN]
    try:
        return Image.open(io.BytesIO(data), formats=formats)
    except UnidentifiedImageError:
        raise PictureError(name, _what_else(data)) from None


def _open_png(data: bytes, name: str, note: TakesNotes) -> Image.Image:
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
    note(Message(f"{name} has damaged metadata, which is ignored."))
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
    if data.startswith((b"II*\0", b"MM\0*")):
        return "is damaged, or is a TIFF with a rare kind of pixel. Save it as PNG."
    return "is damaged, or is no picture. PNG, JPEG, WebP, GIF, TIFF, BMP, AVIF and HEIC are read."


def _has_more_frames(image: Image.Image) -> bool:
    try:
        return bool(getattr(image, "is_animated", False))
    except Exception:  # a damaged second frame does not spoil the first
        return True


def _shrink(
    image: Image.Image, to_rgb: Callable[[Image.Image], Image.Image], max_pixels: int
) -> Image.Image:
    """Converts and averages a tile at a time."""
    width, height = image.size
    factor = next(n for n in itertools.count(2) if -(-width // n) * -(-height // n) <= max_pixels)
    small = Image.new("RGB", (-(-width // factor), -(-height // factor)))
    side = factor * max(1, _TILE_SIDE // factor)
    for top, left in itertools.product(range(0, height, side), range(0, width, side)):
        tile = image.crop((left, top, min(left + side, width), min(top + side, height)))
        small.paste(to_rgb(tile).reduce(factor), (left // factor, top // factor))
    return small
