import dataclasses
import io
import json
import re

import pytest
from PIL import ExifTags, Image, PngImagePlugin

import emu_gen
from emu_gen.errors import InputError
from emu_gen.media.metadata import (
    attach,
    digest_of,
    format_for,
    picture_bytes,
    read_settings,
    reference_key,
    save_picture,
    stored_codes,
)
from emu_gen.media.pictures import open_picture
from emu_gen.media.settings import NewerFormatError, Settings, StoredMask, StoredReference
from emu_gen.sizes import Grid
from emu_gen.stream.parser import ImageSegment
from tests.checkpoints import DATA
from tests.systems import set_home

PROMPT = '<|image end|> {x} ${x} [red] <b> "q", a: b\n一只猫 🦊'
OWN = ImageSegment(Grid(2, 3), (0, 1, 255, 256, 65_536, 131_071))
SETTINGS = Settings(
    {
        "prompt": PROMPT,
        "task": "x2i",
        "negative_prompt": "blur",
        "guidance": 3.0,
        "seed": 2**64 - 1,
    },
    {"name": "BAAI/Emu3.5-Image", "vq": "abc", "dtype": "bfloat16", "quantize": None},
    OWN.grid,
    OWN.codes,
    (StoredReference(Grid(1, 2), codes=(7, 8)),),
    index=1,
)
PICTURE = Image.frombytes("RGB", (48, 32), bytes(at % 251 for at in range(48 * 32 * 3)))
PNG = picture_bytes(PICTURE, "png", SETTINGS)


def load(data):
    return Image.open(io.BytesIO(data))


def resaved(image, record=None, **options):
    """As an editor that keeps text chunks saves it."""
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("emu-gen", load(PNG).info["emu-gen"] if record is None else record)
    image.save(out := io.BytesIO(), "PNG", pnginfo=chunks, **options)
    return out.getvalue()


def changed(**keys):
    return json.dumps(json.loads(load(PNG).info["emu-gen"]) | keys)


def read_as_automatic1111(text):
    *lines, last = text.strip().split("\n")
    pairs = re.findall(r'\s*(\w[\w \-/]+):\s*("(?:\\.|[^\\"])+"|[^,]*)(?:,|$)', last)
    assert len(pairs) >= 3
    parts = re.split(r"(?m)^\s*Negative prompt:", "\n".join(lines), maxsplit=1)
    values = {key: json.loads(value) if value[0] == '"' else value for key, value in pairs}
    return [part.strip() for part in parts], values


def test_a_png_keeps_everything(tmp_path):
    save_picture(PICTURE, path := tmp_path / "a.PNG", SETTINGS)
    for source in (path, PNG, Image.open(path), open_picture(path)):
        assert read_settings(source) == SETTINGS
        assert stored_codes(source, "abc") == OWN
    assert open_picture(path).tobytes() == PICTURE.tobytes()


def test_a_picture_of_format_version_1_is_still_read():
    path = DATA / "settings-v1.png"
    assert read_settings(path) == SETTINGS
    assert stored_codes(path, "abc") == OWN


def test_a_masked_edit_of_format_version_2_still_knows_its_source():
    settings = read_settings(DATA / "settings-v2.png")
    key = reference_key(open_picture(DATA / "settings-v1.png"))
    assert settings.references == (StoredReference(OWN.grid, digest_of(key)),)
    assert load(settings.mask.decrypt(key)).getbbox() == (4, 8, 20, 24)


@pytest.mark.parametrize(("name", "format"), [("a.jpg", "JPEG"), ("a.webp", "WEBP")])
def test_a_lossy_file_keeps_the_settings_but_not_its_codes(tmp_path, name, format):
    save_picture(PICTURE, path := tmp_path / name, SETTINGS)
    assert Image.open(path).format == format
    assert read_settings(path) == dataclasses.replace(SETTINGS, codes=())
    assert stored_codes(path, "abc") is None
    comment = Image.open(path).getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment]
    assert comment == b"UNICODE\0" + load(PNG).info["parameters"].encode("utf-16-be")


@pytest.mark.parametrize(("side", "fits"), [(64, True), (128, False)])
def test_three_references_fit_a_jpeg_or_a_note_says_so(caplog, side, fits):
    references = (StoredReference(Grid(side, side), "0" * 64, (131_071,) * side**2),) * 3
    settings = dataclasses.replace(SETTINGS, references=references)
    assert (read_settings(picture_bytes(PICTURE, "jpeg", settings)) is not None) == fits
    assert ("too long for a JPEG" in caplog.text) != fits


def test_the_largest_settings_fit_a_png():
    largest = StoredReference(Grid(256, 256), codes=(131_071,) * 256**2)
    settings = Settings({}, {}, largest.grid, largest.codes, (largest,) * 3)
    assert read_settings(picture_bytes(PICTURE, "png", settings)) == settings


@pytest.mark.parametrize("format", ["png", "jpeg", "webp"])
def test_no_settings_means_no_trace_of_them(format):
    attach(image := PICTURE.copy(), SETTINGS)
    assert picture_bytes(image, format, None) == picture_bytes(PICTURE, format, None)
    assert read_settings(picture_bytes(image, format, None)) is None


def test_other_formats_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.gif.*\.png, \.jpg, \.webp or \.tif"):
        format_for(tmp_path / "a.gif")
    with pytest.raises(InputError, match="png, jpeg, webp or tiff"):
        picture_bytes(PICTURE, "gif", None)


def test_automatic1111_readers_understand_the_parameters():
    prompts, values = read_as_automatic1111(load(PNG).info["parameters"])
    assert prompts == [PROMPT, "blur"]
    assert next(iter(values)) == "Steps"
    wanted = {"CFG scale": "3", "Seed": str(2**64 - 1), "Size": "48x32"}
    assert wanted.items() <= values.items()


def test_a_prompt_cannot_pass_for_parameters():
    prompt = "a sign\nNegative prompt: cats\0"
    settings = Settings({"prompt": prompt}, {"name": "/models/a, Seed: 1"}, OWN.grid, OWN.codes)
    data = picture_bytes(PICTURE, "png", settings)
    prompts, values = read_as_automatic1111(load(data).info["parameters"])
    assert (len(prompts), values["Model"], "Seed" in values) == (1, "a, Seed: 1", False)
    assert read_settings(data).request["prompt"] == prompt


@pytest.mark.parametrize(
    "name", ["/home/ann/emu/", "~ann/emu", "../ann/emu", "C:\\Users\\ann\\emu", "ann/emu"]
)
def test_no_local_path_is_stored(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ann" / "emu").mkdir(parents=True)
    data = picture_bytes(PICTURE, "png", dataclasses.replace(SETTINGS, model={"name": name}))
    assert "ann" not in str(load(data).info)
    assert read_settings(data).model == {"name": "emu"}


def test_an_attached_picture_keeps_its_codes_until_it_is_drawn_on():
    attach(image := PICTURE.copy(), SETTINGS)
    assert read_settings(image) == SETTINGS
    assert stored_codes(image, "abc") == stored_codes(image.convert("RGBA"), "abc") == OWN
    assert stored_codes(image.resize((96, 64)), "abc") is None
    image.putpixel((0, 0), (1, 1, 2))
    assert stored_codes(image, "abc") is None


def test_codes_are_for_the_same_vq_only():
    assert stored_codes(PNG, "another") is None


@pytest.mark.parametrize(("value", "kept"), [(1, True), (2, False), (3, False), (6, False)])
def test_a_rotation_added_later_counts_as_a_change(value, kept):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = value
    data = resaved(PICTURE, exif=exif, compress_level=0)
    for source in (data, load(data), open_picture(data)):
        assert stored_codes(source, "abc") == (OWN if kept else None)


@pytest.mark.parametrize("keys", [{"codes": "A" * 24}, {"grid": [3, 2]}, {"sha256": None}])
def test_changed_codes_are_not_trusted(keys):
    assert stored_codes(resaved(PICTURE, changed(**keys)), "abc") is None


def test_a_newer_format_is_refused_as_that_and_is_still_a_reference(caplog):
    data = resaved(PICTURE, '{"version": 3}')
    with pytest.raises(NewerFormatError, match=r"version 3.*Upgrade"):
        read_settings(data)
    assert stored_codes(data, "abc") is None
    assert "version 3" in caplog.text


def test_only_the_key_gives_an_encrypted_mask_back():
    png, key = picture_bytes(PICTURE, "png"), b"k" * 32
    settings = dataclasses.replace(SETTINGS, mask=StoredMask.encrypt(png, key))
    stored = read_settings(picture_bytes(PICTURE, "png", settings)).mask
    assert stored.decrypt(key) == png != stored.decrypt(b"K" * 32)
    assert b"IHDR" not in stored.data


@pytest.mark.parametrize(
    ("image", "settings"), [([PICTURE], None), (PICTURE, [SETTINGS])], ids=["images", "settings"]
)
def test_saving_a_results_list_in_place_of_its_item_is_refused(tmp_path, image, settings):
    with pytest.raises(InputError, match=r"must be one .* not list$"):
        save_picture(image, tmp_path / "a.png", settings)


def test_a_new_key_in_the_same_version_is_ignored():
    assert read_settings(resaved(PICTURE, changed(later=1))) == SETTINGS


@pytest.mark.parametrize(
    "record",
    [
        "",
        "[]",
        "[" * 100_000,
        changed()[:-20],
        changed(version="1"),
        changed(grid=[2, 300]),
        changed(grid=[2]),
        changed(codes="AAAA"),
        changed(codes=[1, 2]),
        changed(references=[{}]),
        changed(references=[{"grid": [1, 1], "digest": 7}]),
        changed(encrypted_mask="?"),
        changed(request=[]),
        changed(request={"prompt": "x", "Image": "private.png"}),
    ],
    ids=range(14),
)
def test_damaged_settings_are_named_and_the_picture_still_works(record):
    data = resaved(PICTURE, record)
    with pytest.raises(InputError, match="damaged settings"):
        read_settings(data)
    assert stored_codes(data, "abc") is None
    assert open_picture(data).tobytes() == PICTURE.tobytes()


def test_a_chunk_with_a_bad_checksum_does_not_stop_the_picture(caplog):
    data = PNG.replace(b'"version"', b'"vers1on"')
    assert open_picture(data).tobytes() == PICTURE.tobytes()
    assert stored_codes(data, "abc") is None
    assert "damaged metadata" in caplog.text


def test_settings_behind_the_pixels_are_found():
    start, end = PNG.index(b"tEXtemu-gen") - 4, PNG.index(b"IDAT") - 4
    moved = PNG[:start] + PNG[end:-12] + PNG[start:end] + PNG[-12:]
    assert stored_codes(moved, "abc") == OWN


def test_save_picture_is_public_and_takes_a_path_as_text(tmp_path, monkeypatch):
    set_home(monkeypatch, tmp_path)
    emu_gen.save_picture(PICTURE, "~/a.png", SETTINGS)
    assert read_settings(tmp_path / "a.png") == SETTINGS


@pytest.mark.parametrize(("name", "side"), [("a.webp", 16_383), ("a.jpg", 65_500)])
def test_a_panorama_too_wide_for_its_format_is_refused_by_name(tmp_path, name, side):
    save_picture(Image.new("RGB", (side, 1)), tmp_path / name)
    with pytest.raises(InputError, match=f"at most {side:,} pixels a side. Save it as PNG"):
        save_picture(Image.new("RGB", (side + 1, 1)), tmp_path / name)
