import errno
import itertools
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from emu_gen.cli.main import main
from emu_gen.media.story import StoryFolder
from emu_gen.pipeline import Pipeline
from tests.batch.folders import (
    contents,
    manifest,
    seed_of,
    stamps,
    write,
    write_picture,
    write_prompts,
    write_rows,
)

VERSION_1 = Path(__file__).parent / "version-1"
RELEASED = Path(__file__).parent / "released"

# The process kills itself just before it would rename the fourth picture into place.
KILLED = """
import os, signal, sys
from emu_gen.cli.main import main

pictures = []
def watch(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(".png"):
        pictures.append(arguments[1])
        if len(pictures) == 4:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(watch)
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_after_kill_9_the_same_command_makes_exactly_what_is_missing(batch, tiny):
    rows = write_prompts(7)
    options = ["--model", tiny, "--max-text-tokens", "0", "--size", "32x32"]
    command = [sys.executable, "-c", KILLED, "batch", rows, "-o", "a/out", *options]
    assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
    before = stamps("a/out")
    assert len(before) == 3
    report = batch(rows, "-o", "a/out").report
    assert report["made"] == 4
    assert before.items() < stamps("a/out").items()
    batch(rows, "-o", "b/out", "--seed", report["seed"])
    assert contents("a/out") == contents("b/out")


@pytest.mark.slow
def test_a_stop_at_any_write_of_a_changed_row_loses_nothing(batch, monkeypatch):
    batch(write_rows("old"), "-o", "start/out", "--seed", 1)
    rows, replace = write_rows("new"), Path.replace
    shutil.copytree("start", "clean")
    batch(rows, "-o", "clean/out")
    assert contents("clean/out")["replaced/00000.png"] == contents("start/out")["00000.png"]
    for stop in range(4):  # the record, the picture, the manifest and the sheet
        writes = itertools.count()

        def stopping(draft, path, stop=stop, writes=writes):
            if next(writes) >= stop:
                raise KeyboardInterrupt
            replace(draft, path)

        shutil.copytree("start", f"{stop}")
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", stopping)
            batch(rows, "-o", f"{stop}/out", status=130)
        assert batch(rows, "-o", f"{stop}/out").report["made"] == (stop < 2)
        assert contents(f"{stop}/out") == contents("clean/out")


@pytest.mark.slow
def test_a_finished_batch_imports_no_torch_and_writes_nothing(batch, tiny):
    rows = write_prompts(2)
    batch(rows, "-o", "out")
    times = {path: path.stat().st_mtime_ns for path in Path("out").rglob("*.*") if path.is_file()}
    script = "import sys; from emu_gen.cli.main import main\n"
    script += "sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    options = ["--model", tiny, "--max-text-tokens", "0", "--size", "32x32", "--window", "2"]
    subprocess.run([sys.executable, "-c", script, "batch", rows, "-o", "out", *options], check=True)
    assert times == {path: path.stat().st_mtime_ns for path in times}


def test_only_what_changed_is_made_again(batch):
    write_picture("fox.png")
    edit = {"prompt": "edit", "image": "fox.png", "area": 1024}
    batch(write_rows("a", "b", edit, "d", "e", "f"), "-o", "out")
    before, old = stamps("out"), contents("out")
    write_picture("fox.png", "blue")
    Path("out/00003.png").unlink()
    write("out/00004.png", old["00004.png"][:-200])
    run = batch(write_rows("a", "B", edit, "d", "e", "f", "g"), "-o", "out")
    assert run.report["made"] == 5
    assert "The rows of 2 outputs have changed" in run.err
    kept = {name for name, _ in before.items() & stamps("out").items()}
    assert kept == {"00000.png", "00005.png"}
    new = contents("out")
    assert all(new[name] == old[name] for name in ("00003.png", "00004.png"))
    assert all(new[f"replaced/{n}"] == old[n] != new[n] for n in ("00001.png", "00002.png"))


def test_a_new_seed_is_kept_and_every_earlier_picture_too(batch):
    rows = write_prompts(1)
    for seed in (1, 2, 3):
        batch(rows, "-o", "out", "--seed", seed)
    assert batch(rows, "-o", "out", "-n", 2).report["made"] == 1
    assert {path.as_posix(): seed_of(path) for path in Path("out").rglob("*.png")} == {
        "out/replaced/00000.png": 1,
        "out/replaced/00000~2.png": 2,
        "out/00000.png": 3,
        "out/00000_1.png": 4,
    }


def test_a_removed_rows_picture_stays_and_a_retouched_one_is_left_alone(batch, forbid_loading):
    batch(write_prompts(2), "-o", "out")
    forbid_loading()
    write_picture("out/00000.png")
    before = stamps("out")
    assert "such as 00001.png" in batch(write_prompts(1), "-o", "out").err
    assert (stamps("out"), len(manifest("out")["items"])) == (before, 1)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_batch_keeps_what_it_has_and_begins_a_story_again(batch, monkeypatch, number):
    story = {"prompt": "a", "task": "story", "max_images": 2, "window": 1}
    rows = write_rows(story, {"prompt": "b", "size": "16x16"})
    add_picture = StoryFolder.add_picture

    def stopping(*arguments):
        signal.raise_signal(number)
        return add_picture(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(StoryFolder, "add_picture", stopping)
        run = batch(rows, "-o", "a/out", "--seed", 1, status=128 + number)
    assert "1 of 2 are done. The same command resumes" in run.err
    assert Path("a/out/00000/image-001.png").exists()
    assert json.loads(Path("a/out/00000/segments.json").read_text())["ended"] == "interrupted"
    assert len(json.loads(Path("a/out/failed/00000.json").read_text())) >= 4
    assert (manifest("a/out")["done"], manifest("a/out")["missing"]) == (1, 1)
    assert not list(Path("a").rglob("*.part"))
    assert batch(rows, "-o", "a/out").report["made"] == 1
    batch(rows, "-o", "b/out", "--seed", 1)
    assert contents("a/out") == contents("b/out")


@pytest.mark.slow
def test_a_folder_keeps_to_its_models_weights_wherever_they_are(batch, tiny):
    batch(write_prompts(1), "-o", "out")
    moved, other = (shutil.copytree(tiny, name) for name in ("moved", f"run2/{tiny.name}"))
    for shard in Path(other).glob("*.safetensors"):
        data = shard.read_bytes()
        shard.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    assert batch(write_prompts(2), "-o", "out", "--model", moved).report["made"] == 1
    refusal = batch(write_prompts(2), "-o", "out", "--model", other, status=2).err
    assert "other weights of that name" in refusal
    assert "another --quantize" in batch(write_prompts(2), "-o", "out", "--quantize", "int8").err


@pytest.mark.parametrize("name", ["index.html", "manifest.json", "00000.png"])
def test_files_of_others_are_never_overwritten(batch, name):
    write(f"out/{name}", "mine")
    assert f"{name} is not from this batch" in batch(write_prompts(1), "-o", "out", status=2).err
    assert contents("out") == {name: b"mine"}


def test_a_folder_of_version_1_resumes_after_a_move(batch):
    """The folder is as the first release left it. Never write it again."""
    shutil.copytree(VERSION_1, "moved")
    before = contents("moved/out")
    report = batch("moved/rows.csv", "-o", "moved/out").report
    assert (report["seed"], report["made"], report["done"]) == (41, 1, 4)
    assert seed_of("moved/out/00001.png") == 42
    assert before.items() < contents("moved/out").items()


@pytest.mark.parametrize("removed", [None, "first", "own seed"])
def test_a_finished_folder_of_the_first_release_has_nothing_made_again(forbid_loading, removed):
    """The folder is as commit eae43b6 left it, less its page. Never write it again."""
    forbid_loading()
    shutil.copytree(RELEASED, "set")
    lines = Path("set/rows.csv").read_text().splitlines()
    write("set/rows.csv", "\n".join(line for line in lines if line.split(",")[0] != removed))
    before, items = stamps("set/out"), manifest("set/out")["items"]
    options = "--model demo --area 256 --guidance 2 --max-text-tokens 0 --keep note --no-metadata"
    for _ in range(2):  # the second run finds the manifest that the first has written
        assert main(["batch", "set/rows.csv", "-o", "set/out", *options.split()]) == 0
        assert [
            (one["path"], one["seed"], one["status"]) for one in manifest("set/out")["items"]
        ] == [(one["path"], one["seed"], "done") for one in items if one["id"] != removed]
    assert stamps("set/out") == before


@pytest.mark.slow
def test_a_finished_id_keeps_its_seed_until_the_batchs_seed_or_its_row_changes(batch):
    def run(ids, *options, **prompts):
        rows = write_rows(*({"id": one, "prompt": prompts.get(one, one)} for one in ids))
        made = batch(rows, "-o", "out", *options).report["made"]
        return made, [item["seed"] for item in manifest("out")["items"]]

    assert run("abcd", "--seed", 10) == (4, [10, 11, 12, 13])
    Path("out/manifest.json").unlink()
    assert run("acd", "--seed", 10) == (0, [10, 12, 13])
    assert run("dxbc") == (1, [13, 11, 11, 12])
    assert run("d", "-n", 2) == (1, [13, 14])
    assert run("dc", d="changed") == (1, [10, 12])
    assert run("dc", "--seed", 20) == (2, [20, 21])


@pytest.mark.slow
def test_a_new_row_does_not_take_the_seed_that_an_identical_row_has_kept(batch):
    for ids in ("abc", "bcd"):
        rows = write_rows(*({"id": one, "prompt": "the same"} for one in ids))
        made = batch(rows, "-o", "out", "--seed", 0).report["made"]
    assert (made, [seed_of(f"out/{one}.png") for one in "bcd"]) == (1, [1, 2, 3])
    assert batch(rows, "-o", "out").report["made"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("task", ["t2i", "story"])
def test_a_folder_that_is_removed_during_the_run_is_said_to_be_gone(batch, monkeypatch, task):
    step = Pipeline.step
    monkeypatch.setattr(
        Pipeline, "step", lambda self: shutil.rmtree("out", ignore_errors=True) or step(self)
    )
    run = batch(write_prompts(3), "-o", "out", "--task", task, "--max-images", 1, status=1)
    assert "out is gone" in run.err
    assert not Path("out").exists()


@pytest.mark.slow
def test_pictures_that_are_removed_during_the_run_are_not_left_to_other_shards(batch, monkeypatch):
    step = Pipeline.step
    monkeypatch.setattr(
        Pipeline, "step", lambda self: Path("out/00000.png").unlink(missing_ok=True) or step(self)
    )
    error = batch(write_prompts(2), "-o", "out", "--batch-size", 1, status=1).err
    assert "1 outputs are gone" in error
    assert "shards" not in error


def test_the_tokens_are_kept_when_a_picture_cannot_be_saved(batch, monkeypatch):
    replace = Path.replace

    def full_disk(draft, path):
        if path.suffix == ".png":
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(draft, path)

    monkeypatch.setattr(Path, "replace", full_disk)
    assert "the disk is full" in batch(write_prompts(1), "-o", "out", status=1).err
    [item] = manifest("out")["items"]
    assert len(json.loads(Path("out", item["tokens_file"]).read_text())) >= 4


@pytest.mark.parametrize(
    ("header", "words"),
    [
        ('{"version": 2}', "format version 2, and this release reads up to version 1. Upgrade"),
        ('{"version": 1, "se', "batch.json is damaged"),
        ("[]", "batch.json is damaged"),
    ],
)
def test_a_newer_or_damaged_folder_is_named_as_that(batch, header, words):
    write("out/.emu-gen/batch.json", header)
    assert words in batch(write_prompts(1), "-o", "out", status=2).err
    assert list(contents("out")) == [".emu-gen/batch.json"]


def test_the_remedy_for_a_damaged_header_works(batch):
    batch(write_prompts(1), "-o", "out", "--seed", 5)
    Path("out/.emu-gen/batch.json").unlink()
    assert batch(write_prompts(1), "-o", "out", "--seed", 5).report["made"] == 0
    assert json.loads(Path("out/.emu-gen/batch.json").read_text())["seed"] == 5
