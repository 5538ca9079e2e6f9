import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from emu_gen.media.metadata import read_settings
from tests.batch.folders import manifest, write, write_picture, write_prompts, write_rows

SIZE = (45, 30)


def write_photo(name, size=SIZE):
    Path(name).parent.mkdir(exist_ok=True)
    pixels = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(name)
    return pixels


def write_mask(name, width, size=SIZE):
    """The `width` columns at the left may change."""
    mask = Image.new("L", size)
    mask.paste(255, (0, 0, width, size[1]))
    mask.save(name)


def changed_columns(name, photo):
    return list(np.flatnonzero((np.asarray(Image.open(name)) != photo).any(axis=(0, 2))))


def test_rows_have_their_own_masks_and_a_changed_mask_is_made_again(batch):
    photo = write_photo("set/a.png")
    write_mask("set/m.png", 10)
    rows = "prompt,image,Mask,Keep size\na,a.png,m.png,\nb,a.png,,yes\nc,a.png,,no\n"
    command = (write("set/rows.csv", rows), "-o", "out", "--area", 1024)
    batch(*command, size=None)
    assert changed_columns("out/00000.png", photo) == list(range(10))
    items = manifest("out")["items"]
    assert [item["size"] for item in items] == [[45, 30], [45, 30], [32, 32]]
    assert [item.get("mask") for item in items] == ["m.png", None, None]
    write_mask("set/m.png", 20)
    assert batch(*command, size=None).report["made"] == 1
    assert changed_columns("out/00000.png", photo) == list(range(20))


def test_one_mask_serves_a_folder_and_is_not_edited_itself(batch):
    photo = write_photo("photos/a.png")
    write_mask("photos/mask.png", 10)
    options = ("--prompt", "a", "--mask", "photos/mask.png", "--area", 1024)
    assert batch("photos", "-o", "out", *options, size=None).report["made"] == 1
    assert changed_columns("out/a.png", photo) == list(range(10))


def test_the_flags_apply_to_the_edits_of_a_mixed_file(batch):
    write_photo("a.png")
    rows = write_rows("draw", {"prompt": "edit", "image": "a.png"})
    batch(rows, "-o", "out", "--keep-size", "--area", 1024, size=None)
    assert [item["size"] for item in manifest("out")["items"]] == [[32, 32], [45, 30]]
    error = batch(write_prompts(1), "-o", "other", "--keep-size", status=2).err
    assert "--keep-size: applies to edits" in error


def test_the_sheet_shows_a_large_result_by_a_small_copy(batch):
    Image.new("RGB", (3000, 1500)).save("a.jpg")
    options = ("--prompt", "a", "--image", "a.jpg", "--keep-size", "--format", "jpg")
    batch("-o", "out", *options, "--area", 512, size=None)
    [(link, shown)] = re.findall(
        'href="(.*?)"><img src="(.*?)"', Path("out/index.html").read_text()
    )
    assert [Image.open(f"out/{one}").size for one in (link, shown)] == [(3000, 1500), (512, 256)]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"mask": "empty.png"}, "empty.png is empty"),
        ({"mask": "square.png"}, "another shape"),
        ({"mask": "gone.png"}, "gone.png: no such file"),
        ({"mask": ["square.png"]}, "line 1: mask: must be text"),
        ({"mask": "empty.png", "image": None}, "line 1: mask: applies to an edit"),
        ({"mask_file": "empty.png"}, "add --column mask=mask_file"),
    ],
)
def test_a_bad_mask_is_refused_before_loading(batch, forbid_loading, row, words):
    forbid_loading()
    write_photo("a.png")
    write_mask("empty.png", 0)
    write_picture("square.png", "white")
    rows = write_rows({"prompt": "a", "image": "a.png"} | row)
    assert words in batch(rows, "-o", "out", status=2, size=None).err


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
def test_a_lossy_format_is_said_to_change_the_pixels_outside_the_mask(batch, suffix):
    write_photo("a.png")
    write_mask("m.png", 10)
    rows = write_rows({"prompt": "a", "image": "a.png", "mask": "m.png", "area": 1024})
    said = batch(rows, "-o", "out", "--format", suffix, "--dry-run", size=None).err
    assert said.count(f"--format {suffix} is lossy") == (suffix != "png")
    assert "lossy" not in batch(write_prompts(1), "-o", "out", "--format", suffix, "--dry-run").err


def test_an_ambiguous_mask_is_settled_by_a_flag_or_a_column(batch):
    photo = write_photo("a.png")
    strokes = Image.new("RGBA", SIZE)
    strokes.paste("red", (0, 0, 10, SIZE[1]))
    strokes.save("m.png")
    rows = "prompt,image,mask,Mask mode\na,a.png,m.png,\nb,a.png,m.png,alpha\nc,a.png,,\n"
    command = (write("rows.csv", rows), "-o", "out", "--area", 1024)
    error = batch(*command, status=2, size=None).err
    assert "rows.csv, line 2: mask: " in error
    assert "--mask-mode" in error
    batch(*command, "--mask-mode", "painted", size=None)
    assert changed_columns("out/00000.png", photo) == list(range(10))
    assert changed_columns("out/00001.png", photo) == list(range(10, SIZE[0]))
    modes = [item["options"].get("mask_mode") for item in manifest("out")["items"]]
    assert modes == ["painted", "alpha", None]


def test_a_folder_of_masks_is_paired_by_name(batch, forbid_loading):
    photo = write_photo("photos/a.png")
    write_photo("photos/Beach.tif")
    Path("masks").mkdir()
    write_mask("masks/a.png", 10)
    write_mask("masks/beach.png", 20)
    command = ("photos", "-o", "out", "--prompt", "a", "--area", 1024, "--format", "tiff")
    batch(*command, "--mask", "masks", size=None)
    assert changed_columns("out/a.tif", photo) == list(range(10))
    assert changed_columns("out/Beach.tif", photo) == list(range(20))
    assert ".tif" not in " ".join(re.findall('src="(.*?)"', Path("out/index.html").read_text()))
    forbid_loading()
    assert "own folder" in batch(*command, "--mask", "photos", status=2, size=None).err
    for number in range(30):
        write_photo(f"photos/new{number}.png")
    error = batch(*command, "--mask", "masks", status=2, size=None).err
    assert re.findall(r"new(\d+)\.png", error) == list(map(str, range(30)))


def test_two_masks_of_one_name_are_refused(batch):
    write_photo("photos/a.jpg")
    Path("masks").mkdir()
    for name in ("a.png", "a.tif"):
        write_mask(f"masks/{name}", 10)
    error = batch("photos", "-o", "out", "--prompt", "a", "--mask", "masks", status=2).err
    assert "a.png and a.tif could each be the mask of a.jpg" in error


def test_a_folder_of_the_first_release_goes_on_with_whole_pictures(batch):
    write_photo("a.png", (300, 30))
    write_mask("m.png", 10, (300, 30))
    options = ("-o", "out", "--prompt", "a", "--image", "a.png", "--mask", "m.png", "--area", 1024)
    batch(*options, size=None)
    header = json.loads((path := Path("out/.emu-gen/batch.json")).read_text())
    del header["mask_padding"]
    path.write_text(json.dumps(header))
    assert batch(*options, "-n", 2, size=None).report["made"] == 1
    stored = [read_settings(f"out/{name}.png").request for name in ("00000", "00000_1")]
    assert [one["mask_padding"] for one in stored] == ["auto", "all"]
    batch(*options, "--seed", 99, size=None)  # This writes the header again.
    assert read_settings("out/00000.png").request["mask_padding"] == "all"
