"""A batch uses the inputs that it records, and changes none of them."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from emu_gen.pipeline import Pipeline
from tests.adapters import save_adapter
from tests.batch.folders import contents, manifest, write, write_picture, write_prompts, write_rows
from tests.batch.test_masks import write_mask, write_photo
from tests.systems import link


@pytest.mark.parametrize("name", ["a.png", "m.png"])
def test_a_file_that_changes_during_the_run_is_not_passed_off_as_the_old_one(
    batch, monkeypatch, name
):
    write_photo("a.png")
    write_mask("m.png", 10)
    original, step = Path(name).read_bytes(), Pipeline.step
    rows = write_rows(*({"prompt": one, "image": "a.png", "mask": "m.png"} for one in "ab"))
    command = (rows, "--area", 1024, "--seed", 1, "--batch-size", 1, "-o")
    with monkeypatch.context() as patch:
        patch.setattr(Pipeline, "step", lambda self: write_mask(name, 30) or step(self))
        run = batch(*command, "a/out", status=1, size=None)
    assert f"00001.png failed: {name} has changed since this run began" in run.err
    write(name, original)
    assert batch(*command, "a/out", size=None).report["made"] == 1
    batch(*command, "b/out", size=None)
    assert contents("a") == contents("b")


@pytest.mark.parametrize("is_restored", [False, True])
def test_an_adapter_that_changes_before_it_is_loaded_is_refused(
    batch, tiny, monkeypatch, is_restored
):
    save_adapter(tiny, "first")
    save_adapter(tiny, "second", seed=1)
    shutil.copytree("first", "style")
    load = Pipeline.__init__

    def load_another(*arguments):
        shutil.copytree("second", "style", dirs_exist_ok=True)
        load(*arguments)
        if is_restored:
            shutil.copytree("first", "style", dirs_exist_ok=True)

    monkeypatch.setattr(Pipeline, "__init__", load_another)
    error = batch(write_prompts(1), "-o", "out", "--lora", "style", status=2).err
    assert "--lora have changed since this run began" in error
    assert not list(Path("out").glob("*.png"))


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"image": "out/00000.png"}, ()),
        ({"image": "link.png"}, ()),
        ({"image": "a.png", "mask": "out/00000.png"}, ()),
        ({"id": "00001", "task": "story", "image": "out/00001/image-001.png"}, ()),
        ({"id": "other", "image": "out/00000.png"}, ("--no-metadata",)),
    ],
)
def test_an_earlier_result_that_is_an_input_is_never_changed(batch, forbid_loading, row, options):
    batch(write_rows("a", {"prompt": "b", "task": "story", "max_images": 1}), "-o", "out")
    forbid_loading()
    write_picture("a.png")
    link("link.png", "out/00000.png")
    before = contents("out")
    rows = write_rows({"prompt": "edit", "area": 1024} | row)
    assert "overwrite its own input" in batch(rows, "-o", "out", *options, status=2).err
    assert contents("out") == before


def test_a_finished_result_can_be_the_source_of_another_row(batch):
    batch(write_rows("a"), "-o", "out")
    edit = {"prompt": "edit", "image": "out/00000.png"}
    assert batch(write_rows("a", edit), "-o", "out").report["made"] == 1
    assert "own input" in batch(write_rows("changed", edit), "-o", "out", status=2).err


def test_the_prompt_file_is_never_overwritten(batch, forbid_loading):
    batch(write_rows({"prompt": "a", "task": "ask", "max_text_tokens": 2}), "-o", "out")
    forbid_loading()
    rows = write("out/00000.txt", "a question\n")
    assert "own input" in batch(rows, "-o", "out", "--task", "ask", status=2).err
    rows = write_rows({"prompt": "a"}, {"prompt": "b"}, name="scored/00000/metadata.jsonl")
    assert "own input" in batch(rows, "-o", "scored", "--layout", "geneval", status=2).err


def test_a_scored_layout_does_not_move_an_input_away(batch):
    batch(write_rows({"prompt": "a", "id": "old"}), "-o", "out", "--layout", "dpg")
    rows = write_rows({"prompt": "a", "id": "new", "image": "out/old.png"})
    assert "own input" in batch(rows, "-o", "out", "--layout", "dpg", status=2).err
    assert Image.open("out/old.png").size == (64, 64)
    assert manifest("out.batch")["done"] == 1
