"""What an edit keeps of its source's file: its own values, and details that are safe to share."""

import contextlib
from typing import Any

from PIL import ExifTags, Image
from PIL.ExifTags import Base

from emu_gen.media.colours import ColourConverter
from emu_gen.media.pictures import PictureInput, TakesNotes, open_picture, opened, upright
from emu_gen.messages import Message

# Only these EXIF fields are copied. Others can hold a location, a serial number, or a thumbnail or
# depth map that shows what was removed. For the same reason XMP and IPTC are never copied.
_MAIN_FIELDS = (Base.Artist, Base.Copyright, Base.DateTime, Base.Make, Base.Model)
_CAPTURE_FIELDS = (
    *(Base.DateTimeOriginal, Base.DateTimeDigitized, Base.OffsetTimeOriginal),
    *(Base.ExposureTime, Base.FNumber, Base.ISOSpeedRatings, Base.FocalLength),
    *(Base.LensMake, Base.LensModel, Base.LensSpecification),
)
INCHES = 2  # a value of EXIF's ResolutionUnit
_MAX_DPI = 65_535  # JPEG's limit


def open_original(
    source: PictureInput, name: str, note: TakesNotes
) -> tuple[Image.Image, Image.Image, list[Message]]:
    """What `open_picture` gives, the same picture in its own values, and what those have lost.

    The second is upright, in mode L, LA, I;16, RGB, RGBA or CMYK. Its `info` holds the profile, the
    dpi and the EXIF fields to keep. Neither may be altered, since they can share their pixels.
    """
    with opened(source, name, note) as image:
        bits = _bits(image)
        picture = open_picture(image, name=name, note=note)
        colours, info, losses = ColourConverter(image), _details(image), []
        if colours.is_reversible:
            info |= {"icc_profile": colours.profile} if colours.profile else {}
        else:
            losses.append(f"{name} has a colour space that cannot be written. The result is sRGB.")
        if colours.is_reversible and not colours.is_plain(image):
            original = upright(colours.own_values(image), image)
        else:
            original = picture._new(picture.im)  # A copy of 50 megapixels would take 200 MB.
        if original.size != image.size and "dpi" in info:
            info["dpi"] = info["dpi"][::-1]
        original.info = info
        if bits > (kept := 16 if original.mode == "I;16" else 8):
            losses.append(f"{name} has {bits} bits a channel, and the result has {kept}.")
        if original.mode in ("L", "LA", "I;16"):
            losses.append(f"{name} is stored as grey, so the new part is grey too.")
        if image is not source:
            image.close()
    return picture, original, list(map(Message, losses))


def _bits(image: Image.Image) -> int:
    """Pillow reads colour in 8 bits. Once a PNG is loaded, it no longer tells how many it had."""
    if tags := getattr(image, "tag_v2", None):
        return int(max(tags.get(Base.BitsPerSample, (8,))))
    if any(";16B" in str(tile.args) for tile in getattr(image, "tile", ())):
        return 16
    return 32 if image.mode == "F" else int(image.info.get("bit_depth", 8))


def _details(image: Image.Image) -> dict[Any, Any]:
    exif, dpi = kept_exif(image), dpi_of(image)
    return ({"exif": exif.tobytes()} if exif else {}) | ({"dpi": dpi} if dpi else {})


def dpi_of(image: Image.Image) -> tuple[float, float] | None:
    with contextlib.suppress(Exception):  # It is missing or unreadable.
        if (dpi := image.info.get("dpi")) is None:
            exif = image.getexif()  # WebP and HEIC have it only here.
            if exif.get(Base.ResolutionUnit, INCHES) == INCHES:
                dpi = exif[Base.XResolution], exif[Base.YResolution]
        across, down = (round(float(one), 2) for one in dpi or ())
        if 1 < across <= _MAX_DPI and 1 < down <= _MAX_DPI:  # Pillow says 1 for a TIFF with none.
            return across, down
    return None


def kept_exif(image: Image.Image) -> Image.Exif:
    """The fields for artist, copyright, date, camera and lens. Unreadable ones are left out."""
    kept = Image.Exif()
    with contextlib.suppress(Exception):  # Pillow raises many kinds for damaged EXIF.
        exif = image.getexif()
        kept.update(_writable(exif, _MAIN_FIELDS))
        if capture := _writable(exif.get_ifd(ExifTags.IFD.Exif), _CAPTURE_FIELDS):
            kept[ExifTags.IFD.Exif] = capture
    return kept


def _writable(found: Any, tags: tuple[int, ...]) -> dict[int, Any]:
    fields = {}
    for tag in tags:
        with contextlib.suppress(Exception):  # It is missing, or its value is of the wrong type.
            value, trial = found[tag], Image.Exif()
            # Pillow reads text as Latin-1 but writes it as ASCII, which would turn © into ?.
            is_text = isinstance(value, str) and not value.isascii()
            trial[tag] = value = value.encode("latin-1") if is_text else value
            trial.tobytes()
            fields[tag] = value
    return fields
