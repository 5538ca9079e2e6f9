import contextlib
import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from emu_gen.errors import InputError
from emu_gen.media.pictures import open_picture, to_pixels
from emu_gen.sizes import Grid, grid_for_reference

# Four flat quarters, so that any turn or flip shows, and lossy formats stay close.
COLOURS = np.array([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [120, 120, 120]]], np.uint8)
PICTURE = Image.fromarray(COLOURS).resize((64, 48), Image.Resampling.NEAREST)
GREY = PICTURE.convert("L")
LEVELS = np.asarray(GREY)


def saved(image, format, **options):
    if format == "HEIF":
        pillow_heif.register_heif_opener()
    image.save(out := io.BytesIO(), format, **options)
    return out.getvalue()


def quarters(image):
    width, height = image.size
    return np.asarray(image)[height // 4 :: height // 2, width // 4 :: width // 2].astype(int)


def assert_same(picture, twin, within=0):
    assert (picture.mode, picture.size) == ("RGB", twin.size)
    assert np.abs(quarters(picture) - quarters(twin.convert("RGB"))).max() <= within


def orientation(value):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = value
    return exif.tobytes()


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, height, depth=8, colour=2, rows=b""):
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    body = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + body


@pytest.mark.parametrize(
    ("mode", "format", "within"),
    [
        *(("RGB", format, 0) for format in ("PNG", "TIFF", "BMP", "PPM", "TGA", "JPEG2000")),
        *(("RGB", format, 4) for format in ("JPEG", "WEBP", "AVIF", "HEIF")),
        *((mode, "PNG", 0) for mode in ("1", "L", "LA", "P", "RGBA")),
        ("P", "GIF", 0),
        ("CMYK", "TIFF", 0),
        ("CMYK", "JPEG", 4),
        ("YCbCr", "TIFF", 2),
    ],
)
def test_every_kind_is_its_rgb_twin_whatever_its_name(tmp_path, caplog, mode, format, within):
    original = PICTURE.quantize(4) if mode == "P" else PICTURE.convert(mode)
    (path := tmp_path / "my 猫.JPG").write_bytes(saved(original, format))
    assert_same(open_picture(path), original, within)
    assert not caplog.records


@pytest.mark.parametrize(
    ("levels", "format"),
    [
        (LEVELS.astype("<u2") * 257, "PNG"),
        (LEVELS.astype("<u2") * 257, "PPM"),
        ((LEVELS.astype("<u2") * 257).astype(">u2"), "TIFF"),
        (LEVELS.astype(np.int32) * 257, "TIFF"),
        (LEVELS.astype(np.float32) / 255, "TIFF"),
        (LEVELS.astype(np.float32), "TIFF"),
    ],
)
def test_deep_grey_is_scaled_and_not_clipped(levels, format):
    assert_same(open_picture(saved(Image.fromarray(levels), format)), GREY)


def grey_tiff(bits, row, photometric=1, sample_format=1, order="<"):
    """Two pixels in one row."""
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: photometric, 273: 8, 277: 1, 278: 1}
    tags |= {279: len(row), 339: sample_format}
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, one) for tag, one in tags.items())
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 16)
    return header + row.ljust(8, b"\0") + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    "data",
    [
        grey_tiff(12, bytes.fromhex("fff333")),
        grey_tiff(16, struct.pack("<2H", 0, 52428), photometric=0),
        grey_tiff(8, bytes([0, 204]), photometric=0),
        grey_tiff(32, struct.pack("<2f", 0, 0.8), photometric=0, sample_format=3),
        grey_tiff(16, struct.pack("<2h", 32767, 6553), sample_format=2),
        b"P5 2 1 4095\n" + struct.pack(">2H", 4095, 819),
    ],
    ids=["12", "16 inverted", "8 inverted", "float inverted", "16 signed", "12 PGM"],
)
@pytest.mark.parametrize("max_pixels", [None, 1])
def test_white_and_a_fifth_of_it_in_every_stated_range(data, max_pixels):
    levels = np.asarray(open_picture(data, max_pixels))[0, :, 0].tolist()
    assert levels == ([153] if max_pixels else [255, 51])


def test_a_tiff_that_pillow_cannot_read_is_named():
    with pytest.raises(InputError, match="TIFF with a rare kind of pixel"):
        open_picture(grey_tiff(10, bytes(3), order=">"))


def test_16_bit_colour():
    deep = (np.asarray(PICTURE).astype("u2") * 257).astype(">u2")
    rows = b"".join(b"\0" + row.tobytes() for row in deep)
    assert_same(open_picture(png(64, 48, 16, 2, rows)), PICTURE)


def test_a_dark_16_bit_picture_stays_dark():
    dark = Image.fromarray(np.full((4, 4), 200, np.uint16))
    assert open_picture(saved(dark, "PNG")).getpixel((0, 0)) == (1, 1, 1)


@pytest.mark.parametrize(
    ("image", "options", "colour"),
    [
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), {}, (255, 255, 255)),
        (Image.new("RGBA", (2, 2), (255, 0, 0, 128)), {}, (255, 127, 127)),
        (Image.new("LA", (2, 2), (0, 51)), {}, (204, 204, 204)),
        (Image.new("P", (2, 2), 0), {"transparency": 0}, (255, 255, 255)),
        (Image.new("RGB", (2, 2), (1, 2, 3)), {"transparency": (1, 2, 3)}, (255, 255, 255)),
        (Image.new("I;16", (2, 2), 300), {"transparency": 300}, (255, 255, 255)),
    ],
)
def test_transparency_is_laid_on_white(image, options, colour):
    assert open_picture(saved(image, "PNG", **options)).getpixel((0, 0)) == colour


def test_a_phone_jpeg_is_upright():
    data = saved(PICTURE.resize((400, 300)), "JPEG", exif=orientation(6))
    picture = open_picture(data)
    assert_same(picture, PICTURE.resize((400, 300)).rotate(-90, expand=True), 4)
    assert open_picture(picture).size == (300, 400)  # and is not turned a second time


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("value", [3, 5, 6])
def test_orientation_is_applied_once_in_every_format(format, value):
    tagged = Image.open(io.BytesIO(saved(PICTURE, "PNG", exif=orientation(value))))
    data = saved(PICTURE, format, exif=orientation(value))
    assert_same(open_picture(data), ImageOps.exif_transpose(tagged), 4)


@pytest.mark.parametrize("value", range(10))
def test_every_orientation_of_a_pillow_image_which_is_left_alone(value):
    tagged = Image.open(io.BytesIO(saved(PICTURE, "PNG", exif=orientation(value))))
    assert_same(open_picture(tagged), ImageOps.exif_transpose(tagged))
    assert_same(tagged, PICTURE)


def test_unreadable_exif_is_ignored():
    assert_same(open_picture(saved(PICTURE, "PNG", exif=b"Exif\0\0nonsense")), PICTURE)


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "TIFF", "MPO"])
def test_the_first_frame_is_used_with_a_note(caplog, format):
    data = saved(PICTURE, format, save_all=True, append_images=[ImageOps.flip(PICTURE)])
    assert_same(open_picture(data), PICTURE, 4)
    assert ("The first is used" in caplog.text) == (format != "MPO")  # a phone's JPEG


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def swapped_profile():
    """sRGB with its red and blue primaries exchanged, and still named sRGB."""
    return SRGB.replace(b"rXYZ", b"xXYZ").replace(b"bXYZ", b"rXYZ").replace(b"xXYZ", b"bXYZ")


@pytest.mark.parametrize("mode", ["RGB", "L", "I;16"])
def test_a_linear_profile_named_srgb_is_converted(mode):
    curve = b"para" + bytes(4) + b"\0\3\0\0" + struct.pack(">i", round(2.4 * 65536))
    linear = SRGB.replace(curve, b"para" + bytes(8) + struct.pack(">i", 65536))
    grey = Image.new(mode, (2, 2), {"RGB": (55,) * 3, "L": 55, "I;16": 55 * 257}[mode])
    assert open_picture(saved(grey, "PNG", icc_profile=linear)).getpixel((0, 0)) == (128,) * 3


def test_a_profile_that_rounds_srgb_differently_leaves_the_levels_exact():
    gamma = struct.pack(">i", round(2.4 * 65536))
    rounded = SRGB.replace(gamma, struct.pack(">i", round(2.42 * 65536)))
    ramp = Image.linear_gradient("L").convert("RGB")
    assert rounded != SRGB
    assert np.array_equal(open_picture(saved(ramp, "PNG", icc_profile=rounded)), ramp)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "1"])
def test_a_large_picture_is_shrunk_as_it_is_read(mode):
    levels = np.random.default_rng(0).integers(256, size=(50, 2101, 4), dtype=np.uint8)
    image = Image.fromarray(levels).convert(mode)
    stored = open_picture(saved(image, "PNG", icc_profile=swapped_profile()))
    data = saved(image, "PNG", icc_profile=swapped_profile(), exif=orientation(6))
    assert np.array_equal(open_picture(data, 12_000), stored.reduce(3).rotate(-90, expand=True))
    assert open_picture(data, 50 * 2101).size == (50, 2101)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_colour_profile_is_converted_to_srgb(mode):
    original = PICTURE.quantize(4) if mode == "P" else PICTURE.convert(mode)
    picture = open_picture(saved(original, "PNG", icc_profile=swapped_profile()))
    assert_same(picture, Image.merge("RGB", PICTURE.split()[::-1]), 1)
    assert "icc_profile" not in picture.info


def test_a_broken_profile_gives_a_note(caplog):
    assert_same(open_picture(saved(PICTURE, "PNG", icc_profile=b"nonsense")), PICTURE)
    assert "colour profile" in caplog.text


def test_a_huge_text_chunk_does_not_stop_the_picture(caplog):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("workflow", "x" * 2_000_000, zip=True)
    assert_same(open_picture(saved(PICTURE, "PNG", pnginfo=chunks)), PICTURE)


@pytest.mark.parametrize(("size", "grid"), [((6000, 400), Grid(17, 248)), ((33, 17), Grid(46, 89))])
def test_a_panorama_and_an_icon(size, grid):
    picture = open_picture(PICTURE.resize(size))
    assert grid_for_reference(*picture.size, 1024**2, 16) == grid
    pixels = to_pixels(picture, grid, 16)
    assert (pixels.shape, pixels.dtype) == ((grid.rows * 16, grid.columns * 16, 3), np.uint8)
    assert pixels.flags.writeable  # or torch.from_numpy warns


@pytest.mark.parametrize("size", [(20_001, 10_000), (60_000, 60_000)])
def test_too_many_pixels_are_refused_from_the_header(size):
    with pytest.raises(InputError, match="limit of 200 megapixels"):
        open_picture(png(*size))  # it has no pixel data, so decoding would say "cut off"


@pytest.mark.filterwarnings("error")
def test_pillows_lower_limit_does_not_apply_and_is_put_back(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert open_picture(saved(PICTURE, "TIFF")).size == PICTURE.size
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"hello", "is no picture"),
        (saved(PICTURE, "EPS"), "EPS"),
        (b'<?xml version="1.0"?><svg/>', "SVG"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (saved(PICTURE, "PNG")[:80], "cut off"),
        (saved(PICTURE, "PNG")[:20], "cut off"),
        (saved(PICTURE, "JPEG")[:-60], "cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_picture_is_named(tmp_path, data, cause):
    (path := tmp_path / "a.png").write_bytes(data)
    with pytest.raises(InputError, match=rf"a\.png .*{cause}"):
        open_picture(path)


SAMPLES = [saved(PICTURE.resize((8, 8)), kind) for kind in ("PNG", "JPEG", "WEBP", "GIF", "TIFF")]


@given(st.sampled_from(SAMPLES), st.integers(0, 200), st.binary(max_size=3))
def test_a_damaged_file_opens_or_raises_our_error(data, at, junk):
    with contextlib.suppress(InputError):
        assert open_picture(data[:at] + junk + data[at + 1 :]).mode == "RGB"
