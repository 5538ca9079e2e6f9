import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from emu_gen.errors import OptionError
from emu_gen.media.blending import blend, codes_to_sample
from emu_gen.media.masks import mask_bytes, openai_mode, read_mask
from emu_gen.sizes import Grid
from tests.media.test_pictures import orientation, saved
from tests.photos import photo


def box_mask(size, box):
    mask = Image.new("1", size)
    mask.paste(1, box)
    return mask


def noise(size, seed):
    levels = np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    return Image.fromarray(levels)


SIZE = (90, 60)
MASK = box_mask(SIZE, (12, 6, 45, 33))
GREY = MASK.convert("L")
SOURCE = photo(*SIZE)


def with_alpha(picture, alpha):
    picture = picture.copy()
    picture.putalpha(alpha)
    return picture


def palette(colours):
    """Index 0 is the part that may change."""
    image = Image.fromarray((~np.asarray(MASK)).astype(np.uint8))
    image.putpalette(colours)
    return image


MASKS = {
    "1-bit": saved(MASK, "PNG"),
    "1-bit TIFF": saved(MASK, "TIFF", compression="group4"),
    "grey": saved(GREY, "PNG"),
    "either side of 50%": saved(GREY.point(lambda level: 128 if level else 127), "PNG"),
    "16-bit": saved(Image.fromarray(np.where(MASK, 40_000, 20_000).astype(np.uint16)), "PNG"),
    "RGB": saved(GREY.convert("RGB"), "BMP"),
    "palette": saved(palette([255] * 3 + [0] * 3), "GIF"),
    "JPEG": saved(GREY.convert("RGB"), "JPEG", quality=40),
    "opaque RGBA": saved(GREY.convert("RGBA"), "PNG"),
    "nearly opaque RGBA": saved(with_alpha(GREY.convert("RGB"), 254), "PNG"),
    "erased photo": saved(with_alpha(SOURCE, ImageOps.invert(GREY)), "PNG"),
    "turned": saved(GREY.rotate(90, expand=True), "JPEG", exif=orientation(6)),
    "turned TIFF": saved(GREY.rotate(90, expand=True), "TIFF", exif=orientation(6)),
    "turned RGB": saved(GREY.convert("RGB").rotate(180), "PNG", exif=orientation(3)),
    "turned alpha": saved(
        with_alpha(SOURCE, ImageOps.invert(GREY)).rotate(180), "PNG", exif=orientation(3)
    ),
    "smaller": saved(GREY.reduce(3), "PNG"),
    "larger": saved(GREY.resize((901, 600), Image.Resampling.BILINEAR), "PNG"),
    "WebP": saved(GREY, "WEBP", quality=50),
    "WebP with alpha": saved(with_alpha(SOURCE, ImageOps.invert(GREY)), "WEBP"),
    "AVIF": saved(GREY, "AVIF"),
    "CMYK JPEG": saved(GREY.convert("CMYK"), "JPEG"),
    "floats": saved(Image.fromarray(np.asarray(MASK, np.float32)), "TIFF"),
    "0 and 1": saved(Image.fromarray(np.asarray(MASK).astype(np.uint8)), "PNG"),
    "0 and 1 in RGB": Image.fromarray(np.asarray(MASK).astype(np.uint8)).convert("RGB"),
    "0 and 1 in 16 bits": saved(Image.fromarray(np.asarray(MASK).astype(np.uint16)), "PNG"),
    "Pillow": GREY,
}


@pytest.mark.parametrize("kind", MASKS)
def test_every_kind_of_mask_means_the_same(kind):
    notes = []
    mask = read_mask(MASKS[kind], SOURCE, note=notes.append)
    assert mask.mode == "1" and np.array_equal(mask, MASK)
    assert np.array_equal(read_mask(mask_bytes(mask), SOURCE), MASK)
    assert not notes


def strokes(colour, opacity=255):
    return with_alpha(Image.new("RGB", SIZE, colour), GREY.point(lambda level: level and opacity))


def white_on_black(opaque):
    return with_alpha(GREY.convert("RGB"), box_mask(SIZE, opaque))


def one_clear_pixel():
    mask = GREY.convert("RGBA")
    mask.putpixel((0, 0), (0, 0, 0, 0))
    return mask


AMBIGUOUS = {
    **{name: (strokes(name), "painted") for name in ("red", "black", "white", "ivory")},
    "translucent strokes": (strokes("red", 100), "painted"),
    "one clear pixel": (one_clear_pixel(), "white"),
    "a clear edge": (white_on_black((2, 2, 88, 58)), "white"),
    "yellow on black": (ImageOps.colorize(GREY, "black", "yellow"), "white"),
    "a hole in another picture": (with_alpha(noise(SIZE, 0), ImageOps.invert(GREY)), "alpha"),
    "a hole in white": (with_alpha(Image.new("L", SIZE, 255), ImageOps.invert(GREY)), "alpha"),
    "a palette": (saved(palette([0] * 3 + [255] * 3), "PNG", transparency=0), "alpha"),
    "a clear colour": (saved(GREY.convert("RGB"), "PNG", transparency=(255,) * 3), "alpha"),
}


@pytest.mark.parametrize("kind", AMBIGUOUS)
def test_an_ambiguous_mask_is_refused_until_its_mode_is_given(kind):
    file, mode = AMBIGUOUS[kind]
    with pytest.raises(OptionError, match=f'mask_mode="{mode}"'):
        read_mask(file, SOURCE)
    assert np.array_equal(read_mask(file, SOURCE, mode), MASK)


@pytest.mark.parametrize("colour", ["black", "white"])
def test_strokes_in_the_colour_of_what_they_cover_are_no_copy_of_the_source(colour):
    with pytest.raises(OptionError, match="mask_mode"):
        read_mask(strokes(colour), Image.new("RGB", SIZE, colour))


def test_a_smaller_copy_of_the_source_with_a_hole_is_clear():
    large = photo(900, 600)
    copy = with_alpha(large.resize(SIZE, Image.Resampling.LANCZOS), ImageOps.invert(GREY))
    assert read_mask(copy, large).getbbox() == (120, 60, 450, 330)


@pytest.mark.parametrize("mode", ["alpha", "painted"])
def test_a_mode_that_needs_transparency_refuses_an_opaque_mask(mode):
    with pytest.raises(OptionError, match="has no transparent part"):
        read_mask(GREY, SOURCE, mode)


def test_by_openais_rule_any_transparency_decides():
    assert (openai_mode(strokes("red")), openai_mode(GREY.convert("RGBA"))) == ("alpha", "white")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (saved(Image.new("L", SIZE, 100), "PNG"), "is empty. Paint the part"),
        (saved(GREY.crop((0, 0, 60, 60)), "PNG"), "is 60×60, which is another shape .* 90×60"),
        (saved(GREY.rotate(90, expand=True), "PNG"), "is 60×90.* Turn it"),
        (saved(GREY, "PNG")[:70], "is damaged or cut off"),
    ],
    ids=["empty", "square", "on its side", "cut off"],
)
def test_a_bad_mask_is_refused_by_name(tmp_path, data, cause):
    (path := tmp_path / "sky.png").write_bytes(data)
    with pytest.raises(OptionError, match=rf"sky\.png {cause}") as caught:
        read_mask(path, SOURCE)
    assert caught.value.option == "mask"


@pytest.mark.parametrize(
    ("size", "box", "rows", "columns"),
    [
        ((4000, 3000), (1500, 1000, 1501, 1001), (1, 4), (2, 5)),  # one pixel counts
        ((80, 60), (30, 20, 50, 30), (1, 4), (2, 6)),  # exactly two codes
        ((80, 60), (0, 0, 1, 1), (0, 2), (0, 2)),
        ((4, 3), (3, 2, 4, 3), (3, 6), (5, 8)),  # a pixel is larger than a code
        ((12, 9), (4, 0, 5, 1), (0, 2), (1, 5)),  # a pixel lies in two codes
    ],
)
def test_the_codes_under_the_mask_and_their_neighbours_are_sampled(size, box, rows, columns):
    expected = np.zeros((6, 8), bool)
    expected[slice(*rows), slice(*columns)] = True
    assert np.array_equal(codes_to_sample(box_mask(size, box), Grid(6, 8)), expected)


@given(st.integers(1, 70), st.integers(1, 70), st.floats(0.01, 1), st.integers(0, 99))
def test_a_blend_keeps_the_outside_and_reads_no_source_pixel_inside(width, height, share, seed):
    size, inside = (width, height), np.random.default_rng(seed).random((height, width)) < share
    inside[height // 2, width // 2] = True
    mask, edit, source = Image.fromarray(inside), noise((32, 24), 1), noise(size, 2)
    result = blend(edit, source, mask, Grid(3, 4))
    assert np.array_equal(np.asarray(result)[~inside], np.asarray(source)[~inside])
    assert np.array_equal(blend(edit, result, mask, Grid(3, 4)), result)


@pytest.mark.parametrize("edit_size", [(256, 192), (640, 480), (1024, 768)])
def test_the_seam_fades_inside_the_mask_and_the_middle_is_the_edit(edit_size):
    size = (640, 480)  # a code is 40 pixels wide
    mask = Image.new("1", size)
    ImageDraw.Draw(mask).ellipse((121, 77, 519, 403), fill=1)
    source, edit = Image.new("RGB", size, (100,) * 3), Image.new("RGB", edit_size, (160,) * 3)
    levels = np.asarray(blend(edit, source, mask, Grid(12, 16)))[..., 0].astype(int)
    assert max(np.abs(np.diff(levels, axis=axis)).max() for axis in (0, 1)) <= 6  # of 60
    assert (levels[240, 160:480] == 160).all()


def test_a_white_mask_gives_the_edit():
    edit = noise(SIZE, 1)
    assert np.array_equal(blend(edit, noise(SIZE, 2), Image.new("1", SIZE, 1), Grid(4, 6)), edit)
