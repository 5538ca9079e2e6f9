"""Recognises cameras' RAW files. Many are TIFFs, which would open as their small preview."""

import io
import re
import struct
from collections.abc import Mapping
from typing import Any

from PIL.ExifTags import Base
from PIL.TiffImagePlugin import ImageFileDirectory_v2

_SIGNATURES = re.compile(
    rb"II\*\0....(CR\x02|IIII)"  # Canon's CR2, Phase One's IIQ
    rb"|....ftypcrx |II....HEAPCCDR"  # Canon's CR3 and CRW
    rb"|IIR[OS]|MMOR|IIU\0"  # Olympus's ORF, Panasonic's RW2
    rb"|FUJIFILMCCD-RAW|FOVb|\0MRM",  # Fujifilm's RAF, Sigma's X3F, Minolta's MRW
    re.DOTALL,
)
_SENSOR_DATA = (32803, 34892)  # the values of PhotometricInterpretation for CFA and LinearRaw
_PREVIEW = 1  # the value of NewSubfileType for a reduced copy of another picture in the file


def is_raw(data: bytes) -> bool:
    if _SIGNATURES.match(data):
        return True
    try:
        tags, file = ImageFileDirectory_v2(data[:8]), io.BytesIO(data)
        file.seek(tags.next)
        tags.load(file)
    except (SyntaxError, struct.error):  # It is no TIFF.
        return False
    return has_raw_tags(tags)


def has_raw_tags(tags: Mapping[int, Any]) -> bool:
    """`tags` are those of a TIFF's first directory.

    It holds the sensor's data in Pentax's PEF. In Nikon's NEF, Sony's ARW and most others it holds
    a preview, and points to the data.
    """
    return (
        Base.DNGVersion in tags
        or tags.get(Base.PhotometricInterpretation) in _SENSOR_DATA
        or (Base.SubIFDs in tags and tags.get(Base.NewSubfileType) == _PREVIEW)
    )
