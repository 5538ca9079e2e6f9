"""Pictures that carry their settings: in text chunks for PNG, in EXIF for JPEG and WebP."""

import hashlib
import io
import logging
import os
from dataclasses import replace
from pathlib import Path

from PIL import ExifTags, Image, PngImagePlugin

from emu_gen.errors import InputError
from emu_gen.io import files, values
from emu_gen.media.pictures import Source, name_of, open_picture, opened
from emu_gen.media.settings import Settings, from_json, to_json, to_parameters
from emu_gen.stream.parser import ImageSegment

__all__ = [
    "FORMATS",
    "Settings",
    "attach",
    "format_for",
    "is_unaltered",
    "picture_bytes",
    "read_settings",
    "save_picture",
    "stored_codes",
]

log = logging.getLogger("emu_gen")

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_CHUNK = "emu-gen"
_MAKER_NOTE = b"emu-gen\0"
_MAX_JPEG_EXIF = 65533
_MAX_SIDES = {"JPEG": 65_500, "WEBP": 16_383}


def format_for(path: Path) -> str:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"{path}: a picture's name must end in .png, .jpg or .webp")
    return FORMATS[path.suffix.lower()]


def save_picture(
    image: Image.Image, path: str | os.PathLike[str], settings: Settings | None = None
) -> None:
    """Writes a PNG, JPEG or WebP, by the name's ending, either whole or not at all."""
    path = values.path(path)
    files.write_whole(path, picture_bytes(image, format_for(path), settings))


def picture_bytes(
    image: Image.Image, format: str, settings: Settings | None = None, quality: int = 95
) -> bytes:
    """`format` is png, jpeg or webp, in either case. With no settings, the file has no metadata."""
    kind = FORMATS.get(f".{format.lower().lstrip('.')}")
    if kind is None:
        raise InputError(f"the picture format must be png, jpeg or webp, not {format!r}")
    if kind in _MAX_SIDES and max(image.size) > _MAX_SIDES[kind]:
        raise InputError(
            f"the picture is {image.width}×{image.height}, and {kind} holds at most "
            f"{_MAX_SIDES[kind]:,} pixels a side. Save it as PNG."
        )
    out = io.BytesIO()
    if kind == "PNG":
        chunks = PngImagePlugin.PngInfo()
        for key, text in (_chunks(image, settings) if settings else {}).items():
            chunks.add_text(key, text)  # not compressed: Pillow refuses to inflate above 1 MiB
        image.save(out, kind, pnginfo=chunks)
    else:
        exif = _exif(image, settings) if settings else b""
        if kind == "JPEG" and len(exif) > _MAX_JPEG_EXIF:
            log.warning("The settings are too long for a JPEG and are left out. A PNG keeps them.")
            exif = b""
        image.save(out, kind, exif=exif, quality=quality, subsampling=0)
    return out.getvalue()


def attach(image: Image.Image, settings: Settings) -> None:
    """Gives `image` the `info` that it would have if it were saved as a PNG and opened again."""
    for key, text in _chunks(image, settings).items():
        image.info[key] = text


def read_settings(source: Source, name: str | None = None) -> Settings | None:
    """None for a picture that is not ours. Raises for damaged settings, or a newer format."""
    with opened(source, name) as image:
        record = _record(image)
    return None if record is None else from_json(record, name or name_of(source))[0]


def stored_codes(source: Source, vq_fingerprint: str) -> ImageSegment | None:
    """The codes that gave exactly these pixels through this VQ network, if the picture has them.

    `source` may be what `open_picture` returned, which saves reading the file twice.
    """
    name = name_of(source)
    with opened(source) as image:
        try:
            settings = read_settings(image, name)
        except InputError as error:
            log.warning("%s It is used as a plain picture.", error)
            return None
        if settings is None or not settings.codes:
            return None
        if settings.model.get("vq") != vq_fingerprint:
            log.info("%s was made with another VQ network, so it is encoded afresh.", name)
            return None
        if not is_unaltered(image):
            log.info("%s was altered after it was made, so it is encoded afresh.", name)
            return None
    return ImageSegment(settings.grid, settings.codes)


def is_unaltered(source: Source) -> bool:
    """Whether the picture is a PNG of ours that still has the pixels it was saved with."""
    with opened(source) as image:
        if (record := _record(image)) is None:
            return False
        settings, digest = from_json(record, name_of(source))
        return digest == _digest(open_picture(image), settings)  # upright, so a rotation counts


def _chunks(image: Image.Image, settings: Settings) -> dict[str, str]:
    if settings.mask:  # its codes do not give its pixels, so a later edit must encode it afresh
        settings = replace(settings, codes=())
    return {
        "parameters": to_parameters(settings, image.size),
        _CHUNK: to_json(settings, _digest(image.convert("RGB"), settings)),
    }


def _digest(picture: Image.Image, settings: Settings) -> str:
    """Covers the codes too, so that neither can change without the other."""
    codes = ",".join(map(str, settings.codes))
    digest = hashlib.sha256(f"{picture.width}x{picture.height} {settings.grid} {codes} ".encode())
    digest.update(picture.tobytes())
    return digest.hexdigest()


def _exif(image: Image.Image, settings: Settings) -> bytes:
    """Without the picture's own codes, since lossy saving alters the pixels."""
    comment = b"UNICODE\0" + to_parameters(settings, image.size).encode("utf-16-be")
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {
        ExifTags.Base.UserComment: comment,  # where AUTOMATIC1111 looks
        ExifTags.Base.MakerNote: _MAKER_NOTE + to_json(settings, None).encode(),
    }
    return exif.tobytes()


def _record(image: Image.Image) -> str | bytes | None:
    if image.format == "PNG":
        image.load()  # some tools move the text behind the pixels
    if _CHUNK in image.info:
        return str(image.info[_CHUNK])
    try:
        note = image.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.MakerNote)
    except Exception:  # unreadable EXIF is not ours
        return None
    is_ours = isinstance(note, bytes) and note.startswith(_MAKER_NOTE)
    return note[len(_MAKER_NOTE) :] if note and is_ours else None
