import struct

import pytest
from PIL import Image
from PIL.ExifTags import Base

from emu_gen.errors import InputError
from emu_gen.media.pictures import open_picture
from tests.media.test_pictures import saved

PREVIEW = Image.new("RGB", (16, 12))


def tiff(*tags):
    """One directory with these whole numbers, and no pixels that Pillow could read."""
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags)
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


DNG = saved(PREVIEW, "TIFF", tiffinfo={Base.DNGVersion: b"\1\4\0\0"})
RAW = {
    "DNG": DNG,
    "NEF": tiff((Base.NewSubfileType, 1), (Base.SubIFDs, 8)),
    "PEF": tiff((Base.PhotometricInterpretation, 32803)),
    "CR2": b"II*\0\x10\0\0\0CR\2\0" + bytes(64),
    "CR3": b"\0\0\0\x18ftypcrx " + bytes(64),
    "ORF": b"IIRO" + bytes(64),
    "RW2": b"IIU\0" + bytes(64),
    "RAF": b"FUJIFILMCCD-RAW " + bytes(64),
}


@pytest.mark.parametrize("kind", RAW)
def test_raw_is_refused_by_name_whatever_its_extension(tmp_path, kind):
    (path := tmp_path / "a.tif").write_bytes(RAW[kind])
    with pytest.raises(InputError, match=r"a\.tif is a camera's RAW file"):
        open_picture(path)


def test_a_preview_that_pillow_opened_is_refused_too(tmp_path):
    (path := tmp_path / "a.dng").write_bytes(DNG)
    with pytest.raises(InputError, match="RAW"):
        open_picture(Image.open(path))


@pytest.mark.parametrize("options", [{}, {"big_tiff": True}, {"tiffinfo": {Base.Make: "NIKON"}}])
def test_a_developed_tiff_is_read(options):
    assert open_picture(saved(PREVIEW, "TIFF", **options)).size == PREVIEW.size
