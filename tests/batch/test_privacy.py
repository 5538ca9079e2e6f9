"""What someone who is given a batch's folder can learn of its sources."""

import io
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from emu_gen.media.metadata import read_settings
from tests.batch.folders import contents, manifest, stamps, write, write_picture, write_rows
from tests.batch.test_masks import write_mask, write_photo
from tests.batch.test_resume import VERSION_1

STORY = {"prompt": "tell", "task": "story", "max_images": 1, "image": "a.png"}
EDIT = ("--prompt", "a", "--image", "a.png", "--area", 1024, "-o", "out")


def pictures(folder="."):
    """The files that hold a picture, in hidden folders too."""
    return {name for name in contents(folder) if name.endswith((".png", ".jpg", ".webp"))}


def signed(folder):
    return {name for name in pictures(folder) if b"emu-gen" in Path(folder, name).read_bytes()}


def shown():
    return re.findall('<img src="(.*?)"', Path("out/index.html").read_text(encoding="utf-8"))


@pytest.fixture(autouse=True)
def _source(_in_an_empty_folder):
    write_photo("a.png")
    write_mask("m.png", 10)


def test_the_folder_holds_nothing_of_its_sources(batch):
    rows = write_rows({"prompt": "edit", "image": "a.png", "mask": "m.png"}, STORY)
    batch(rows, "-o", "out", "--area", 1024, size=None)
    assert pictures("out") == {"00000.png", "00001/image-001.png"}
    for name in pictures("out"):
        assert [one.codes for one in read_settings(f"out/{name}").references] == [()]
    [copy] = pictures("out.thumbnails")
    assert shown()[0] == f"../out.thumbnails/{copy}"


def test_no_metadata_makes_no_copy_of_a_source_anywhere(batch):
    batch(*EDIT, "--mask", "m.png", "--no-metadata", "--embed-references", size=None)
    assert pictures() == {"a.png", "m.png", "out/00000.png"}
    assert (shown(), signed("out")) == (["00000.png"], set())


def test_references_are_embedded_by_flag_or_by_column(batch):
    rows = write("rows.csv", "prompt,image,Embed references\na,a.png,\nb,a.png,no\n")
    batch(rows, "-o", "out", "--area", 1024, "--embed-references")
    stored = [read_settings(f"out/0000{row}.png").references[0] for row in (0, 1)]
    assert [len(one.codes) for one in stored] == [stored[0].grid.codes, 0]
    assert shown()[0].startswith(".emu-gen/thumbnails/")


def test_finished_results_are_held_to_what_is_asked_of_their_references(batch, forbid_loading):
    batch(*EDIT, "--embed-references")
    batch(*EDIT, "-o", "plain")
    forbid_loading()
    assert "references" not in batch(*EDIT, "--embed-references").err
    assert "references" not in batch(*EDIT, "-o", "plain", "--no-embed-references").err
    assert "can recover. Add --no-metadata" in batch(*EDIT).err
    assert "can recover" in batch(*EDIT, "--no-embed-references", status=2).err
    assert "can recover" in batch(*EDIT, "--prompt", "changed", "--dry-run").err
    assert "hold no references" in batch(*EDIT, "-o", "plain", "--embed-references").err


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
def test_no_metadata_cleans_a_finished_folder_and_keeps_every_pixel(batch, forbid_loading, suffix):
    def run(prompt, *options):
        rows = write_rows({"prompt": prompt, "image": "a.png"}, STORY, *others)
        return batch(rows, "-o", "out", "--area", 1024, "--format", suffix, *options)

    others = [{"prompt": "removed", "image": "m.png", "embed_references": False}]
    run("replaced", "--embed-references")
    others = []
    run("edit", "--embed-references")
    kept = {f"{stem}.{suffix}" for stem in ("00000", "00002", "replaced/00000")}
    kept.add("00001/image-001.png")
    assert signed("out") == kept < pictures("out")
    before = {name: np.asarray(Image.open(f"out/{name}")) for name in kept}
    forbid_loading()
    assert run("edit", "--no-metadata").report["done"] == 2
    assert (pictures("out"), signed("out")) == (kept, set())
    assert not Path("out.thumbnails").exists()
    for name in kept:
        assert np.array_equal(Image.open(f"out/{name}"), before[name])
        assert not Image.open(f"out/{name}").getexif()
    assert json.loads(Path("out/00001/segments.json").read_text())["omitted_references"] == 1
    assert "reference-1.png" not in Path("out/00001/index.html").read_text(encoding="utf-8")
    assert "Removed" not in run("edit", "--no-metadata").err


def test_a_folder_of_an_earlier_release_is_warned_of_and_can_be_cleaned(batch):
    shutil.copytree(VERSION_1, "old")
    command = ("old/rows.csv", "-o", "old/out")
    assert "such as edit.png, whose references" in batch(*command).err
    write_picture("old/out/.emu-gen/thumbnails/0123456789abcdef.jpg")
    assert batch(*command, "--no-metadata").report["made"] == 0
    assert pictures("old/out") == {"00000.png", "00001.png", "edit.png", "00003/image-001.png"}
    assert signed("old/out") == set()
    assert "references" not in batch(*command).err


def test_cleaning_does_not_pass_a_cut_off_picture_as_whole(batch):
    batch(*EDIT)
    write("out/00000.png", Path("out/00000.png").read_bytes()[:-200])
    assert batch(*EDIT, "--no-metadata").report["made"] == 1
    assert signed("out") == set()


def test_a_picture_that_needs_its_exif_is_not_stripped(batch):
    batch(*EDIT, "--format", "jpg")
    with Image.open(io.BytesIO(Path("out/00000.jpg").read_bytes())) as picture:
        exif = picture.getexif()
        exif[ExifTags.Base.Orientation] = 6
        picture.save("out/00000.jpg", exif=exif)
    before = contents("out")
    assert "has been turned" in batch(*EDIT, "--format", "jpg", "--no-metadata", status=2).err
    assert contents("out") == before


def test_each_shard_cleans_its_own_pictures(batch):
    command = (write_rows("a", "b"), "-o", "out")
    batch(*command)
    batch(*command, "--no-metadata", "--shard", "0/2")
    assert signed("out") == {"00001.png"}
    before = stamps("out")
    batch(*command, "--no-metadata", "--shard", "1/2")
    assert (signed("out"), stamps("out")["00000.png"]) == (set(), before["00000.png"])


def test_a_large_result_has_one_small_copy_which_cleaning_keeps(batch):
    Image.new("RGB", (2100, 2100)).save("large.jpg")
    options = (*EDIT[:2], "--image", "large.jpg", *EDIT[4:], "--keep-size", "--format", "jpg")
    for seed in (1, 2):
        batch(*options, "--seed", seed, size=None)
    batch(*options, "--no-metadata", size=None)
    assert pictures("out") == {"00000.jpg", "replaced/00000.jpg", *shown()}
    assert shown() == [manifest("out")["items"][0]["result_thumbnail"]]


def test_a_batch_runs_where_nothing_can_be_written_beside_it(batch):
    write("out.thumbnails", "mine")
    assert batch(*EDIT).report["made"] == 1
    assert (shown(), Path("out.thumbnails").read_text()) == (["00000.png"], "mine")


def test_a_note_in_the_manifest_names_a_source_without_its_folder(batch):
    frames = [Image.new("RGB", (40, 40), colour) for colour in ("red", "blue")]
    frames[0].save("moving.gif", save_all=True, append_images=frames[1:])
    batch(*EDIT[:2], "--image", "moving.gif", *EDIT[4:])
    assert (
        "moving.gif has several frames. The first is used." in manifest("out")["items"][0]["notes"]
    )
    assert not any(os.fsencode(Path.cwd()) in data for data in contents("out").values())
