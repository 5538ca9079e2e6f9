"""What a masked edit keeps of a photograph's file, and which part of it the model sees."""

import io
import struct
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import GPS, IFD, Base

from emu_gen import InputError, ModelOptions, Pipeline, Request
from emu_gen.media.colours import to_srgb
from emu_gen.media.metadata import picture_bytes, read_settings, stored_codes
from emu_gen.media.pictures import open_picture
from emu_gen.media.stripping import without_settings
from emu_gen.pipeline.canvas import Canvas
from emu_gen.sizes import Grid
from tests.media.test_pictures import saved
from tests.photos import box_mask, changed, photo

SIZE, BOX = (300, 200), (200, 120, 230, 150)
SOURCE, MASK = photo(*SIZE), box_mask(SIZE, BOX)
INSIDE = np.asarray(MASK) > 0
REQUEST = Request("a fox", images=[SOURCE], mask=MASK, area=64 * 64, seed=3, max_text_tokens=0)
COPYRIGHT = "© Zoë".encode()
SECRETS = b"SERIAL-7", b"Secret Street", b"THUMBNAIL", b"DepthMap"


def wide_gamut():
    """sRGB's profile with the primaries of Display P3."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {b"r": (0.5151, 0.2412, -0.001), b"g": (0.292, 0.6922, 0.0419)}
    for name, xyz in (primaries | {b"b": (0.1571, 0.0666, 0.7841)}).items():
        (at,) = struct.unpack_from(">I", profile, profile.index(name + b"XYZ") + 4)
        struct.pack_into(">3i", profile, at + 8, *(round(65536 * one) for one in xyz))
    return bytes(profile)


def camera_exif(orientation=1):
    exif = Image.Exif()
    exif.update({Base.Artist: "Ann", Base.Copyright: COPYRIGHT, Base.Model: "Z9"})
    exif[Base.Orientation] = orientation
    exif[IFD.GPSInfo] = {GPS.GPSLatitudeRef: "N", GPS.GPSMapDatum: "Secret Street"}
    exif[IFD.Exif] = {
        Base.DateTimeOriginal: "2020:01:02 03:04:05",
        Base.LensModel: "50mm",
        Base.FNumber: 2.8,
        Base.BodySerialNumber: "SERIAL-7",
        Base.MakerNote: b"THUMBNAIL",
    }
    return exif.tobytes()


P3 = wide_gamut()
DETAILS = {"icc_profile": P3, "dpi": (300, 300), "exif": camera_exif()}
CAMERA = saved(SOURCE, "JPEG", xmp=b"<x>DepthMap</x>", comment=b"Secret Street", **DETAILS)
CUTOUT = Image.merge("RGBA", [*SOURCE.split(), Image.linear_gradient("L").resize(SIZE)])
DEEP = Image.fromarray(np.random.default_rng(0).integers(0, 65536, SIZE[::-1], np.uint16))
FILES = {
    "sRGB": saved(SOURCE, "PNG"),
    "wide gamut": CAMERA,
    "wide gamut with alpha": saved(CUTOUT, "PNG", icc_profile=P3),
    "grey": saved(SOURCE.convert("L"), "JPEG"),
    "grey with alpha": saved(CUTOUT.convert("LA"), "PNG"),
    "alpha": saved(CUTOUT, "WEBP"),
    "16-bit PNG": saved(DEEP, "PNG"),
    "16-bit TIFF": saved(DEEP, "TIFF"),
    "CMYK": saved(SOURCE.convert("CMYK"), "TIFF"),
}


def load(data):
    return Image.open(io.BytesIO(data))


@pytest.fixture(scope="module")
def pipeline(tiny):
    return Pipeline.load(ModelOptions(model=tiny, device="cpu"))


@pytest.fixture(scope="module")
def edit(pipeline):
    def run(source=SOURCE, **options):
        return pipeline.generate(replace(REQUEST, images=[source], **options))

    return run


def file_of(result, format, note=pytest.fail):
    return picture_bytes(result.images[0], format, result.settings[0], note=note)


@pytest.mark.parametrize("padding", ["auto", "all"])
@pytest.mark.parametrize("kind", FILES)
def test_the_stored_values_stay_outside_the_mask(edit, kind, padding):
    source, result = load(FILES[kind]), edit(FILES[kind], mask_padding=padding)
    for format in ("tiff",) if kind == "CMYK" else ("png", "tiff"):
        written = load(file_of(result, format))
        assert written.mode == source.mode
        assert written.info.get("icc_profile") == source.info.get("icc_profile")
        differs = np.asarray(written) != np.asarray(source)
        assert not differs[~INSIDE].any() and differs[INSIDE].mean() > 0.5
        if "alpha" in kind:
            assert (np.asarray(written.getchannel("A"))[INSIDE] == 255).all()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_they_stay_in_every_orientation(edit, orientation, format):
    stored = SOURCE.transpose(Image.Transpose.TRANSPOSE) if orientation > 4 else SOURCE
    data = saved(stored, format, **DETAILS | {"exif": camera_exif(orientation)})
    written = load(file_of(edit(data), "png"))
    assert Base.Orientation not in written.getexif() and written.getexif()[Base.Artist] == "Ann"
    assert Image.fromarray(changed(written, ImageOps.exif_transpose(load(data)))).getbbox() == BOX


@pytest.mark.parametrize("mask", [Image.new("1", SIZE, 1), None])
def test_the_new_part_is_converted_into_the_sources_colours(mask):
    original, green = SOURCE.copy(), Image.new("RGB", (64, 48), (0, 200, 0))
    original.info = {"icc_profile": P3}
    result = Canvas(original, mask).finish(green, Grid(3, 4))
    assert result.getpixel((9, 9))[0] > 60  # sRGB's green is not the purest in Display P3.
    assert to_srgb(result).getpixel((9, 9)) == pytest.approx((0, 200, 0), abs=6)


@pytest.mark.parametrize("options", [{}, {"mask": None, "keep_size": True}, {"extend": "2:1"}])
def test_credits_are_kept_and_nothing_that_could_give_away_more(edit, options):
    result = edit(CAMERA, **options)
    assert all(secret in CAMERA for secret in SECRETS)
    for format in ("png", "jpeg", "webp", "tiff"):
        full, bare = file_of(result, format), picture_bytes(result.images[0], format)
        exif = load(full).getexif()
        capture = exif.get_ifd(IFD.Exif)
        assert (exif[Base.Artist], exif[Base.Model]) == ("Ann", "Z9") and COPYRIGHT in full
        assert (capture[Base.LensModel], capture[Base.FNumber]) == ("50mm", 2.8)
        assert capture[Base.DateTimeOriginal] == "2020:01:02 03:04:05"
        assert read_settings(full).request["prompt"] == "a fox"
        assert IFD.GPSInfo not in exif and not exif.get_ifd(IFD.IFD1)
        assert not any(secret in full for secret in SECRETS)
        for data in (bare, without_settings(full, "it")):
            assert Base.Artist not in load(data).getexif() and read_settings(data) is None
            assert load(data).info["icc_profile"] == P3
        for image in map(load, (full, bare)):
            dpi = image.info.get("dpi") or [image.getexif()[Base.XResolution]] * 2
            assert [round(one) for one in dpi] == [300, 300] and image.info["icc_profile"] == P3


def test_a_plain_edit_keeps_nothing_of_the_file(edit):
    written = load(file_of(edit(CAMERA, mask=None), "png"))
    assert set(written.info) == {"emu-gen", "parameters"}


@pytest.mark.parametrize("format", ["png", "tiff"])
def test_a_result_with_a_profile_keeps_its_codes_for_the_next_edit(edit, format):
    result = edit(CAMERA, mask=None, keep_size=True)
    own = stored_codes(open_picture(file_of(result, format)), None, pytest.fail)
    assert own.codes == result.settings[0].codes


def test_keep_size_may_give_a_grey_picture_colours(edit):
    assert edit(FILES["grey"], mask=None, keep_size=True).images[0].mode == "RGB"
    assert "the new part is grey too" in edit(FILES["grey"]).notes[0]


@pytest.mark.parametrize(
    ("kind", "format", "mode", "lost"),
    [
        ("alpha", "jpeg", "RGB", "transparency"),
        ("grey with alpha", "jpeg", "L", "transparency"),
        ("grey with alpha", "webp", "RGBA", None),
        ("16-bit PNG", "jpeg", "L", "16 bits"),
        ("16-bit PNG", "webp", "RGB", "16 bits"),
        ("CMYK", "png", "RGB", "CMYK"),
    ],
)
def test_a_format_says_what_it_cannot_hold(edit, kind, format, mode, lost):
    result, notes = edit(FILES[kind]), []
    written = load(file_of(result, format, notes.append))
    assert written.mode == mode and len(notes) == bool(lost)
    assert all(f"cannot hold {lost}" in note for note in notes)
    shown, wanted = (np.asarray(to_srgb(one), int) for one in (written, result.images[0]))
    assert np.abs(shown - wanted).mean() < 4


def test_colour_in_16_bits_is_said_to_become_8(edit):
    data = bytearray(saved(photo(600, 200), "TIFF"))  # The same bytes hold 300 pixels of 16 bits.
    data = data.replace(struct.pack("<3H", 8, 8, 8), struct.pack("<3H", 16, 16, 16), 1)
    data = data.replace(struct.pack("<I", 600), struct.pack("<I", 300), 1)
    assert "has 16 bits a channel, and the result has 8" in edit(bytes(data)).notes[0]


def crop_of(size, box, padding="auto", area=1024**2):
    return (
        Canvas(Image.new("1", size), box_mask(size, box).convert("1")).cropped(padding, area).crop
    )


@pytest.mark.parametrize(
    ("box", "padding", "crop"),
    [
        ((1000, 1000, 2000, 1600), "auto", (750, 750, 2250, 1850)),
        ((0, 2400, 1000, 3000), "auto", (0, 1900, 1500, 3000)),  # moved to stay inside
        ((2000, 1500, 2100, 1600), "auto", (1538, 1038, 2562, 2062)),  # grown to the area
        ((1000, 500, 2600, 2100), "auto", None),  # It would gain 1.44.
        ((1000, 500, 2600, 2100), 400, (600, 100, 3000, 2500)),
        ((1000, 500, 2600, 2100), 0, (1000, 500, 2600, 2100)),
        ((2000, 1500, 2100, 1600), 5000, None),
        ((2000, 1500, 2100, 1600), "all", None),
    ],
)
def test_the_part_that_the_model_sees(box, padding, crop):
    assert crop_of((4000, 3000), box, padding) == crop


@given(st.data(), st.integers(1, 90), st.integers(1, 90), st.integers(1, 3000), st.integers(0, 30))
def test_a_crop_holds_the_mask_and_the_area_and_stays_inside(data, width, height, area, padding):
    (left, right), (top, bottom) = (
        sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2)))
        for side in (width, height)
    )
    if crop := crop_of((width, height), (left, top, right, bottom), padding, area):
        assert 0 <= crop.left <= max(0, left - padding) and 0 <= crop.top <= max(0, top - padding)
        assert min(width, right + padding) <= crop.right <= width
        assert min(height, bottom + padding) <= crop.bottom <= height
        assert crop.size[0] * crop.size[1] >= area


def test_a_small_mask_is_edited_as_its_surroundings_alone_would_be(edit):
    result, crop = edit(), (183, 103, 247, 167)
    assert "The model sees the 64×64 pixels from x=183, y=103, at 64×64" in result.notes[0]
    alone = edit(SOURCE.crop(crop), mask=MASK.crop(crop))
    assert not changed(result.images[0].crop(crop), alone.images[0]).any()
    assert edit(mask_padding="all").settings[0].grid == Grid(3, 5)


@pytest.mark.parametrize(
    ("extend", "border"),
    [("10,0,31,20", (10, 0, 31, 20)), ("2:1", (50, 0, 50, 0)), ("1:1", (0, 50, 0, 50))],
)
def test_extending_is_the_same_as_a_transparent_border(edit, extend, border):
    framed = ImageOps.expand(SOURCE.convert("RGBA"), border, (0, 0, 0, 0))
    result = edit(mask=None, extend=extend)
    assert not changed(result.images[0], edit(framed, mask=framed).images[0]).any()
    assert not changed(ImageOps.crop(result.images[0], border), SOURCE).any()
    assert stored_codes(result.images[0], None, pytest.fail) is None


@pytest.mark.parametrize("padding", [0, "all"])
def test_a_border_and_a_mask_are_both_drawn(edit, padding):
    [image] = edit(CUTOUT, extend=(0, 0, 0, 20), mask_padding=padding).images
    assert Image.fromarray(changed(image.crop((0, 0, *SIZE)), CUTOUT)).getbbox() == BOX
    assert image.height == 220 and (np.asarray(image)[200:, :, 3] == 255).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extend": "100"}, "extend: must be the pixels to add"),
        ({"extend": "0,0,0,0"}, "extend: must be the pixels to add"),
        ({"extend": "-1,0,5,0"}, "extend: must be the pixels to add"),
        ({"extend": "16:0"}, "extend: must be the pixels to add"),
        ({"extend": "3:2"}, "300×200, which is 3:2 already"),
        ({"extend": "0,0,90000,90000"}, "the limit is 200 megapixels"),
        ({"extend": "2:1", "task": "t2i"}, "extend: applies to an edit"),
        ({"mask_padding": "-3"}, "mask_padding: must be pixels, all or auto"),
    ],
)
def test_bad_options(edit, options, message):
    with pytest.raises(InputError, match=message):
        edit(**options)


@pytest.mark.parametrize("model", ["tiny", "tiny_flash"])
def test_a_redo_keeps_the_codes_outside_the_mask_and_has_no_reference(request, model):
    pipeline = Pipeline.load(ModelOptions(model=request.getfixturevalue(model), device="cpu"))
    drawing = Request("a fox", size="128x96", seed=1, max_text_tokens=0)
    first, mask = pipeline.generate(drawing), box_mask((128, 96), (112, 80, 128, 96))
    redo = replace(drawing, task="t2i", images=first.images, mask=mask, size=None, seed=2)
    result = pipeline.generate(redo)
    differs = np.not_equal(result.settings[0].codes, first.settings[0].codes).reshape(6, 8)
    assert differs[4:, 6:].sum() == differs.sum() >= 3
    assert result.prompt_tokens == first.prompt_tokens
    assert not changed(result.images[0], first.images[0])[np.asarray(mask) == 0].any()
    assert pipeline.generate(replace(redo, seed=1)).tokens == first.tokens
