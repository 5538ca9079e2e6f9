"""Removes the metadata from a picture. Only a TIFF is written anew, so a JPEG loses nothing."""

import contextlib

from PIL import ExifTags

from emu_gen.errors import InputError
from emu_gen.media.metadata import picture_bytes
from emu_gen.media.pictures import opened

_SIGNATURES = (b"emu-gen", "emu-gen".encode("utf-16-be"))  # An EXIF comment is in UTF-16.
_PNG_METADATA = (b"tEXt", b"zTXt", b"iTXt", b"eXIf")
_JPEG_METADATA, _JPEG_PIXELS = b"\xff\xe1", b"\xff\xda"  # APP1 holds EXIF and XMP
_WEBP_METADATA, _WEBP_METADATA_FLAGS = (b"EXIF", b"XMP "), 0b1100


def without_settings(data: bytes, name: str) -> bytes:
    """The file with no text, EXIF or XMP. One that names emu-gen nowhere is returned as it is."""
    if not any(signature in data for signature in _SIGNATURES):
        return data
    if data.startswith((b"II*\0", b"MM\0*")):
        with opened(data, name) as image:
            return picture_bytes(image.copy(), "tiff")  # A copy has none of the file's tags.
    strip = {b"\x89P": _strip_png, b"\xff\xd8": _strip_jpeg, b"RI": _strip_webp}.get(data[:2])
    if strip is None or _is_turned(data):
        raise InputError(
            f"{name} has been turned or converted by another program, so its settings cannot be "
            "removed without changing it. Export it without metadata from that program."
        )
    return strip(data)


def _is_turned(data: bytes) -> bool:
    with contextlib.suppress(InputError), opened(data) as image:  # A cut-off file is stripped too.
        return "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    return False


def _strip_png(data: bytes) -> bytes:
    kept, at = [data[:8]], 8
    while at < len(data):
        end = at + 12 + int.from_bytes(data[at : at + 4], "big")  # length, type, data, CRC
        if data[at + 4 : at + 8] not in _PNG_METADATA:
            kept.append(data[at:end])
        at = end
    return b"".join(kept)


def _strip_jpeg(data: bytes) -> bytes:
    kept, at = [data[:2]], 2
    while (marker := data[at : at + 2]) not in (_JPEG_PIXELS, b""):
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4], "big")  # the length counts itself
        if marker != _JPEG_METADATA:
            kept.append(data[at:end])
        at = end
    return b"".join([*kept, data[at:]])


def _strip_webp(data: bytes) -> bytes:
    kept, at = bytearray(data[:12]), 12
    while at < len(data):
        kind, size = data[at : at + 4], int.from_bytes(data[at + 4 : at + 8], "little")
        end = at + 8 + size + size % 2  # a chunk is padded to an even length
        if kind not in _WEBP_METADATA:
            kept += data[at:end]
        at = end
    if kept[12:16] == b"VP8X" and len(kept) > 20:  # Its flags announce the other chunks.
        kept[20] &= ~_WEBP_METADATA_FLAGS
    kept[4:8] = (len(kept) - 8).to_bytes(4, "little")
    return bytes(kept)
