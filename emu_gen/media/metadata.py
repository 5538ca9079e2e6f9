"""Pictures that carry their settings: in text chunks for PNG, and in EXIF for the other formats."""

import hashlib
import io
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin
from PIL.ExifTags import IFD, Base

from emu_gen.errors import InputError
from emu_gen.io import files, values
from emu_gen.media import colours
from emu_gen.media.originals import INCHES, dpi_of, kept_exif
from emu_gen.media.pictures import (
    MAKER_NOTE,
    SETTINGS_CHUNK,
    PictureInput,
    TakesNotes,
    ignore,
    name_of,
    open_picture,
    opened,
    settings_record,
)
from emu_gen.media.settings import Settings, from_json, to_json, to_parameters
from emu_gen.messages import Message
from emu_gen.stream.parser import ImageSegment

log = logging.getLogger("emu_gen")

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
FORMATS |= {".tif": "TIFF", ".tiff": "TIFF"}
LOSSLESS = ("PNG", "TIFF")
_LACKING_MODES = {
    "PNG": ("CMYK",),
    "TIFF": (),
    "JPEG": ("LA", "RGBA", "I;16"),
    "WEBP": ("L", "LA", "I;16", "CMYK"),
}
_MAX_JPEG_EXIF = 65533
_HASHED_ROWS = 256
_MAX_SIDES = {"JPEG": 65_500, "WEBP": 16_383}


def format_for(path: Path) -> str:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"{path}: a picture's name must end in .png, .jpg, .webp or .tif")
    return FORMATS[path.suffix.lower()]


def lossy_mask_notes(format: str, name: str) -> list[Message]:
    """For a masked edit that is to be saved in this format, which the user knows by `name`."""
    lossy = Message(f"{name} is lossy. Only PNG and TIFF keep the pixels outside the mask.")
    return [] if _kind(format) in LOSSLESS else [lossy]


def _kind(format: str) -> str:
    if (kind := FORMATS.get(f".{format.lower().lstrip('.')}")) is None:
        raise InputError(f"the picture format must be png, jpeg, webp or tiff, not {format!r}")
    return kind


def save_picture(
    image: Image.Image, path: str | os.PathLike[str], settings: Settings | None = None
) -> None:
    """Writes a PNG, JPEG, WebP or TIFF, by the name's ending, either whole or not at all."""
    path = values.path(path)
    files.write_whole(path, picture_bytes(image, format_for(path), settings))


def picture_bytes(
    image: Image.Image,
    format: str,
    settings: Settings | None = None,
    quality: int = 95,
    note: TakesNotes = log.warning,
) -> bytes:
    """`format` is png, jpeg, webp or tiff, in either case.

    The file keeps the picture's profile and dpi. With settings, it keeps `kept_exif` too.
    """
    if not isinstance(image, Image.Image):
        raise InputError(f"the picture must be one Pillow image, not {type(image).__name__}")
    if not isinstance(settings, Settings | None):
        raise InputError(f"the settings must be one picture's, not {type(settings).__name__}")
    kind = _kind(format)
    if kind in _MAX_SIDES and max(image.size) > _MAX_SIDES[kind]:
        raise InputError(
            f"the picture is {image.width}×{image.height}, and {kind} holds at most "
            f"{_MAX_SIDES[kind]:,} pixels a side. Save it as PNG."
        )
    image, out = _storable(image, kind, note), io.BytesIO()
    exif = _exif(image, kind, settings)
    if kind == "JPEG" and len(exif.tobytes()) > _MAX_JPEG_EXIF:
        note(Message("The settings are too long for a JPEG and are left out. A PNG has room."))
        exif = kept_exif(image)
        exif = exif if len(exif.tobytes()) <= _MAX_JPEG_EXIF else Image.Exif()
    given = {
        "exif": exif or None,
        "dpi": dpi_of(image),
        "icc_profile": image.info.get("icc_profile"),
    }
    options: dict[str, Any] = {name: value for name, value in given.items() if value}
    if kind == "PNG":
        options["pnginfo"] = chunks = PngImagePlugin.PngInfo()
        for key, text in (_chunks(image, settings) if settings else {}).items():
            chunks.add_text(key, text)  # not compressed: Pillow refuses to inflate above 1 MiB
    elif kind == "TIFF":
        # Pillow cannot write EXIF into a compressed TIFF.
        options |= {"compression": "raw", "tiffinfo": dict(options.pop("exif", {}))}
    else:
        options |= {"quality": quality, "subsampling": 0}
    image.save(out, kind, **options)
    return out.getvalue()


def attach(image: Image.Image, settings: Settings) -> None:
    """Gives `image` the `info` that it would have if it were saved as a PNG and opened again."""
    for key, text in _chunks(image, settings).items():
        image.info[key] = text


def read_settings(source: PictureInput, name: str | None = None) -> Settings | None:
    """None for a picture that is not ours. Raises for damaged settings, or a newer format."""
    with opened(source, name) as image:
        record = settings_record(image)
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
    """Whether the picture is a PNG or TIFF of ours that still has the pixels it was saved with."""
    with opened(source) as image:
        if (record := settings_record(image)) is None:
            return False
        settings, digest = from_json(record, name_of(source))
        shown = open_picture(image, note=ignore)  # upright, so a rotation counts
        return digest == _digest(shown, settings)


def _chunks(image: Image.Image, settings: Settings) -> dict[str, str]:
    if settings.is_blended:  # its codes do not give its pixels, so a later edit encodes it afresh
        settings = replace(settings, codes=())
    # The digest says whether the codes still hold, or the picture can stand in for its source.
    stands_in = settings.is_blended and any(one.codes for one in settings.references)
    digest = _digest(colours.to_srgb(image), settings) if settings.codes or stands_in else None
    return {
        "parameters": to_parameters(settings, image.size),
        SETTINGS_CHUNK: to_json(settings, digest),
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


def _exif(image: Image.Image, kind: str, settings: Settings | None) -> Image.Exif:
    exif = kept_exif(image) if settings else Image.Exif()
    if kind == "WEBP" and (dpi := dpi_of(image)):  # WebP has no other place for it.
        exif.update({Base.XResolution: dpi[0], Base.YResolution: dpi[1]})
        exif[Base.ResolutionUnit] = INCHES
    if settings and kind != "PNG":
        # Lossy saving alters the pixels, so only a TIFF keeps the picture's own codes.
        is_exact = kind in LOSSLESS
        record = _chunks(image, settings)[SETTINGS_CHUNK] if is_exact else to_json(settings, None)
        comment = b"UNICODE\0" + to_parameters(settings, image.size).encode("utf-16-be")
        exif[IFD.Exif] = exif.get(IFD.Exif, {}) | {
            Base.UserComment: comment,  # where AUTOMATIC1111 looks
            Base.MakerNote: MAKER_NOTE + record.encode(),
        }
    return exif


def _storable(image: Image.Image, kind: str, note: TakesNotes) -> Image.Image:
    """The picture in a mode that the format has. A note says what that loses."""
    if image.mode not in _LACKING_MODES[kind]:
        return image
    if image.mode == "CMYK":
        note(Message(f"{kind} cannot hold CMYK, so the colours become sRGB. TIFF can."))
    elif image.mode == "I;16":
        note(Message(f"{kind} cannot hold 16 bits, so the picture has 8. PNG and TIFF can."))
    elif kind == "JPEG":
        note(Message("JPEG cannot hold transparency, so that part is white. PNG and TIFF can."))
    if kind == "JPEG":
        return colours.flattened(image)
    converted = colours.to_srgb(image.convert("L") if image.mode == "LA" else image)
    if image.mode == "LA":
        converted.putalpha(image.getchannel("A"))
    converted.info = {key: value for key, value in image.info.items() if key != "icc_profile"}
    return converted
