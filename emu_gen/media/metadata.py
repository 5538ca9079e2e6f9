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
from emu_gen.media.pictures import PictureInput, TakesNotes, ignore, name_of, open_picture, opened
from emu_gen.media.settings import Settings, from_json, to_json, to_parameters
from emu_gen.messages import Message
from emu_gen.stream.parser import ImageSegment

log = logging.getLogger("emu_gen")

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_CHUNK = "emu-gen"
_MAKER_NOTE = b"emu-gen\0"
_MAX_JPEG_EXIF = 65533
_HASHED_ROWS = 256
_MAX_SIDES = {"JPEG": 65_500, "WEBP": 16_383}


def format_for(path: Path) -> str:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"{path}: a picture's name must end in .png, .jpg or .webp")
    return FORMATS[path.suffix.lower()]


def lossy_mask_note(name: str) -> Message:
    """For a masked edit that is saved as a JPEG or a WebP."""
    return Message(f"{name} is lossy. Only a PNG keeps the pixels outside the mask.")


def save_picture(
    image: Image.Image, path: str | os.PathLike[str], settings: Settings | None = None
) -> None:
    """Writes a PNG, JPEG or WebP, by the name's ending, either whole or not at all."""
    path = values.path(path)
    files.write_whole(path, picture_bytes(image, format_for(path), settings))


def picture_bytes(
    image: Image.Image,
    format: str,
    settings: Settings | None = None,
    quality: int = 95,
    note: TakesNotes = log.warning,
) -> bytes:
    """`format` is png, jpeg or webp, in either case. With no settings, the file has no metadata."""
    if not isinstance(image, Image.Image):
        raise InputError(f"the picture must be one Pillow image, not {type(image).__name__}")
    if not isinstance(settings, Settings | None):
        raise InputError(f"the settings must be one picture's, not {type(settings).__name__}")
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
            note(Message("The settings are too long for a JPEG and are left out. A PNG has room."))
            exif = b""
        image.save(out, kind, exif=exif, quality=quality, subsampling=0)
    return out.getvalue()


def attach(image: Image.Image, settings: Settings) -> None:
    """Gives `image` the `info` that it would have if it were saved as a PNG and opened again."""
    for key, text in _chunks(image, settings).items():
        image.info[key] = text


def read_settings(source: PictureInput, name: str | None = None) -> Settings | None:
    """None for a picture that is not ours. Raises for damaged settings, or a newer format."""
    with opened(source, name) as image:
        record = _record(image)
    return None if record is None else from_json(record, name or name_of(source))[0]


def stored_codes(
    picture: Image.Image, vq: str | None, note: TakesNotes = log.warning
) -> ImageSegment | None:
    """The codes that gave exactly the pixels of a picture from `open_picture`, if it has them.

    `vq` is the fingerprint of the VQ network that they must belong to. None accepts any.
    """
    try:
        settings = read_settings(picture)
    except InputError as error:
        note(Message(error.message, " It is used as a plain picture."))
        return None
    if settings is None or not settings.codes:
        return None
    if vq not in (None, settings.model.get("vq")):
        cause = "was made with another VQ network"
    elif not is_unaltered(picture):
        cause = "was altered after it was made"
    else:
        return ImageSegment(settings.grid, settings.codes)
    note(Message(f"{name_of(picture)} {cause}, so it is encoded afresh."))
    return None


def reference_key(picture: Image.Image) -> bytes:
    """A hash of all that an edit takes from a picture that `open_picture` gave: its pixels, and its
    own codes. It is never stored, since it decrypts the mask."""
    own = stored_codes(picture, None, ignore)
    return _hash(picture, f"reference {list(own.codes) if own else ''}")


def digest_of(key: bytes) -> str:
    """What a picture stores of a reference, given its `reference_key`."""
    return hashlib.sha256(key).hexdigest()


def reference_digest(picture: Image.Image) -> str:
    return digest_of(reference_key(picture))


def is_unaltered(source: PictureInput) -> bool:
    """Whether the picture is a PNG of ours that still has the pixels it was saved with."""
    with opened(source) as image:
        if (record := _record(image)) is None:
            return False
        settings, digest = from_json(record, name_of(source))
        shown = open_picture(image, note=ignore)  # upright, so a rotation counts
        return digest == _digest(shown, settings)


def _chunks(image: Image.Image, settings: Settings) -> dict[str, str]:
    if settings.mask:  # its codes do not give its pixels, so a later edit must encode it afresh
        settings = replace(settings, codes=())
    return {
        "parameters": to_parameters(settings, image.size),
        _CHUNK: to_json(settings, _digest(image.convert("RGB"), settings)),
    }


def _digest(picture: Image.Image, settings: Settings) -> str:
    """Covers the codes too, so that neither can change without the other."""
    return _hash(picture, f"{settings.grid} {','.join(map(str, settings.codes))}").hex()


def _hash(picture: Image.Image, text: str) -> bytes:
    """SHA-256 of the size, the text and the pixels, which are copied a few rows at a time."""
    width, height = picture.size
    hashed = hashlib.sha256(f"{width}x{height} {text} ".encode())
    for top in range(0, height, _HASHED_ROWS):
        hashed.update(picture.crop((0, top, width, min(top + _HASHED_ROWS, height))).tobytes())
    return hashed.digest()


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
