"""What is saved may be shared, so it holds nothing of its references unless asked."""

import base64
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageOps, PngImagePlugin

from emu_gen.cli import replay
from emu_gen.cli.main import main
from emu_gen.media.metadata import read_settings, reference_digest
from emu_gen.media.pictures import open_picture
from emu_gen.media.story_file import read_story
from tests.cli.commands import refuses, reports, succeeds
from tests.photos import box_mask, changed, photo

SIZE = (151, 100)
QUICK = ("--area", "96x64", "--seed", 1, "--max-text-tokens", 0)
EDIT = ("edit", "a fox", "--image", "photo.png", *QUICK)
STORY = ("generate", "a fox", "--task", "story", "--image", "photo.png", "--max-images", 1, *QUICK)


@pytest.fixture
def model(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo(*SIZE).save("photo.png")
    ImageOps.mirror(photo(*SIZE)).save("other.png")
    box_mask(SIZE, (10, 10, 40, 40)).save("mask.png")
    return "--model", tiny, "--device", "cpu"


def same(*names):
    return not changed(*map(Image.open, names)).any()


@pytest.mark.parametrize("name", ["out.png", "out.jpg", "out.webp"])
def test_a_picture_keeps_only_a_digest_and_replays_with_the_source(capsys, model, name):
    succeeds(capsys, *EDIT, *model, "-o", name)
    assert reports(capsys, "info", name)["references"] == [
        {"grid": [4, 6], "digest": reference_digest(open_picture("photo.png")), "embedded": False}
    ]
    assert "--image" in refuses(capsys, "edit", "--from", name, "--model", "./missing")
    Image.open("photo.png").save("renamed.tif")
    again = "edit", "--from", name, "--image", "renamed.tif", "-o", f"again-{name}"
    assert "differ" not in succeeds(capsys, *again, *model).err
    assert same(name, f"again-{name}")


def test_a_replay_tells_when_it_gets_other_references(capsys, model):
    succeeds(capsys, *EDIT, "--image", "other.png", *model, "-o", "out.png")

    def said(*names):
        images = [part for name in names for part in ("--image", name)]
        return refuses_to_load(capsys, "edit", "--from", "out.png", *images)

    assert "differ" not in said("photo.png", "other.png")
    assert "mask.png is not reference 2 of out.png" in said("photo.png", "mask.png")
    assert "other.png is reference 2 of out.png, not reference 1" in said("other.png", "photo.png")
    assert "made from 2 references, not 1" in said("photo.png")


def refuses_to_load(capsys, *arguments):
    """The notes of a command that ends where it looks for the model."""
    assert main([*arguments, "--model", "./missing"]) == 2
    said = capsys.readouterr().err
    assert "missing" in said.splitlines()[-1]
    return said


def test_a_source_that_a_server_shrank_is_recognised(capsys, model, monkeypatch):
    monkeypatch.setattr(replay, "LARGE_PICTURE", 60 * 60)
    open_picture("photo.png", 60 * 60).save("shrunk.png")
    succeeds(capsys, "edit", "a", "--image", "shrunk.png", *QUICK, *model, "-o", "out.png")
    again = "edit", "--from", "out.png", "--image", "photo.png"
    assert "differ" not in refuses_to_load(capsys, *again)


def test_a_masked_edit_shows_neither_codes_nor_the_masks_outline(capsys, model):
    succeeds(capsys, *EDIT, "--mask", "mask.png", *model, "-o", "out.png")
    text = Image.open("out.png").info["emu-gen"]
    assert '"codes"' not in text and '"mask"' not in text
    assert b"IHDR" not in base64.b64decode(json.loads(text)["encrypted_mask"])
    again = "edit", "--from", "out.png", *model, "-o", "again.png"
    assert "--mask" in refuses(capsys, *again, "--image", "other.png")
    succeeds(capsys, *again, "--image", "other.png", "--mask", "mask.png")
    succeeds(capsys, *again, "--image", "photo.png")
    assert same("again.png", "out.png")


def test_a_replay_embeds_nothing_unless_it_is_asked_itself(capsys, model):
    succeeds(capsys, *EDIT, "--mask", "mask.png", "--embed-references", *model, "-o", "out.png")
    succeeds(capsys, "edit", "--from", "out.png", *model, "-o", "again.png")
    [first], [second] = (read_settings(name).references for name in ("out.png", "again.png"))
    assert first.codes and not second.codes and first.digest == second.digest
    # The source was not at hand, so there was no key to keep the mask with.
    third = "edit", "--from", "again.png", "--image", "photo.png", *model, "-o", "third.png"
    assert "--mask" in refuses(capsys, *third)
    succeeds(capsys, *third, "--mask", "mask.png")
    assert same("third.png", "out.png")


def test_a_masked_edit_of_format_version_1_replays_alone(capsys, model):
    as_then = "--mask-padding", "all", "--embed-references"
    succeeds(capsys, *EDIT, "--mask", "mask.png", *as_then, *model, "-o", "out.png")
    record = json.loads(Image.open("out.png").info["emu-gen"]) | {"version": 1}
    del record["references"][0]["digest"], record["request"]["mask_padding"]
    (chunks := PngImagePlugin.PngInfo()).add_text("emu-gen", json.dumps(record))
    Image.open("out.png").save("old.png", pnginfo=chunks)
    for flags in ((), ("--image", "photo.png")):
        printed = succeeds(capsys, "edit", "--from", "old.png", *flags, *model, "-o", "again.png")
        assert same("again.png", "out.png") and "differ" not in printed.err


@pytest.mark.slow
def test_an_edit_of_our_own_picture_replays_on_its_codes(capsys, model):
    succeeds(capsys, "generate", "a", "--size", "48x32", *QUICK[2:], *model, "-o", "first.png")
    succeeds(capsys, "edit", "b", "--image", "first.png", *QUICK[2:], *model, "-o", "second.png")
    succeeds(capsys, "edit", "--from", "second.png", "--image", "first.png", *model, "-o", "a.png")
    assert Image.open("a.png").size == (48, 32) and same("a.png", "second.png")


@pytest.mark.slow
def test_references_that_were_shrunk_to_fit_replay_on_the_same_grids(capsys, model, tiny):
    shutil.copytree(tiny, "short")
    config = json.loads(Path("short/config.json").read_text())
    Path("short/config.json").write_text(json.dumps(config | {"max_position_embeddings": 900}))
    settings = {"format_version": 1, "defaults": {"area": 256 * 256}}
    Path("short/emu_gen.json").write_text(json.dumps(settings))
    images = "--image", "photo.png", "--image", "other.png", "--image", "photo.png"
    common = *images, "--model", "short", "--device", "cpu"
    first = "edit", "a", "--size", "32x32", *QUICK[2:], "-o", "out.png"
    assert "are shrunk" in succeeds(capsys, *first, *common).err
    succeeds(capsys, "edit", "--from", "out.png", *common, "-o", "again.png")
    made, replayed = (read_settings(name).references for name in ("out.png", "again.png"))
    assert made[0].grid.codes > made[1].grid.codes and made == replayed
    assert same("out.png", "again.png")


@pytest.mark.slow
def test_a_story_folder_holds_its_references_only_on_request(capsys, model):
    def record():
        return json.loads(Path("story/segments.json").read_text())

    succeeds(capsys, *STORY, *model, "--embed-references", "-o", "story")
    assert same("story/reference-1.png", "photo.png") and "omitted_references" not in record()
    succeeds(capsys, *STORY, *model, "-o", "story")
    assert (record()["references"], record()["omitted_references"]) == ([], 1)
    assert not list(Path("story").glob("reference*"))
    assert not read_settings("story/image-001.png").references[0].codes


@pytest.mark.parametrize(("flags", "count"), [((), 0), (("--embed-references",), 1)])
def test_a_story_file_does_likewise(capsys, model, flags, count):
    succeeds(capsys, *STORY, *model, *flags, "-o", "a.pb")
    assert len(read_story(Path("a.pb").read_bytes(), "a.pb").references) == count
