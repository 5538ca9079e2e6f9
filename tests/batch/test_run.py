import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

from emu_gen import ModelOptions, Pipeline, Request
from emu_gen.cli.main import main
from emu_gen.families.catalog import default_model
from emu_gen.media.metadata import read_settings
from emu_gen.pipeline import sizing
from emu_gen.pipeline.codec import ImageCodec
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

EXAMPLES = Path(__file__).parents[2] / "prompts"


def test_row_i_is_the_lone_picture_of_seed_plus_i(batch, tiny):
    rows = write_rows({"prompt": "a", "size": "64x48"}, "a", {"prompt": "b", "seed": 3}, "a")
    assert batch(rows, "-o", "out", "--seed", 10).report["made"] == 4
    pipeline = Pipeline.load(str(tiny))
    for row, (prompt, seed, size) in enumerate(
        [("a", 10, "64x48"), ("a", 11, "32x32"), ("b", 3, "32x32"), ("a", 13, "32x32")]
    ):
        lone = pipeline.generate(Request(prompt, seed=seed, size=size, max_text_tokens=0))
        assert Image.open(f"out/0000{row}.png").tobytes() == lone.images[0].tobytes()
    visible = [name for name in contents("out") if not name.startswith(".")]
    assert visible == [*(f"0000{row}.png" for row in range(4)), "index.html", "manifest.json"]


def test_samples_count_up_from_the_rows_seed_and_a_repeated_row_repeats_no_picture(batch):
    rows = write_rows("a", "b", "a", {"prompt": "c", "seed": 50, "n": 2, "id": "own"})
    batch(rows, "-o", "out", "--seed", 10, "-n", 3)
    assert {path.stem: seed_of(path) for path in Path("out").glob("*.png")} == {
        **{"00000": 10, "00000_1": 11, "00000_2": 12},
        **{"00001": 11, "00001_1": 12, "00001_2": 13},
        **{"00002": 13, "00002_1": 14, "00002_2": 15},
        **{"own": 50, "own_1": 51},
    }


def test_the_engine_stays_full(batch, monkeypatch):
    active, step = [], Pipeline.step
    monkeypatch.setattr(Pipeline, "step", lambda self: active.append(self.active) or step(self))
    rows = [{"prompt": "a", "size": f"{16 * (1 + number % 3)}x16"} for number in range(9)]
    batch(write_rows(*rows), "-o", "out", "--batch-size", 3, "--window", 1)
    assert active[0] == 3
    assert active == sorted(active, reverse=True)  # it drains once, at the end


def test_every_task_in_one_file(batch):
    write_picture("fox.png")
    rows = write_rows(
        {"prompt": "<b>a</b> & 猫", "id": "a #1", "Note": "mine"},
        {"prompt": "edit", "image": "fox.png", "area": 1024},
        {"prompt": "tell", "task": "story", "max_images": 2},
        {"prompt": "what", "task": "ask", "max_text_tokens": 3},
    )
    batch(rows, "-o", "out", "--seed", 1, "--keep", "note", "--format", "JPEG")
    picture, edit, story, answer = manifest("out")["items"]
    assert (picture["prompt"], picture["data"]) == ("<b>a</b> & 猫", {"Note": "mine"})
    assert Image.open("out/a #1.jpg").format == "JPEG"
    assert (edit["task"], edit["references"], edit["size"]) == ("x2i", ["fox.png"], [32, 32])
    segments = json.loads(Path("out", story["path"], "segments.json").read_text())
    assert [one["file"] for one in segments["segments"]] == ["image-001.png", "image-002.png"]
    assert segments["ended"] == story["ended"] == "max_images"
    assert Path("out/00003.txt").read_bytes().decode() == "".join(answer["text"]) + "\n"
    page = Path("out/index.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;a&lt;/b&gt; &amp; 猫" in page
    sources = ["a%20%231.jpg", *edit["thumbnails"], "00001.jpg", "00002/image-001.png"]
    assert re.findall('<img src="(.*?)"', page) == sources


def test_all_faults_come_together_before_the_model_loads(batch, forbid_loading):
    forbid_loading()
    write("broken.png", "no picture")
    rows = write_rows(
        "fine",
        {"prompt": "a", "size": "9000x64"},
        {"prompt": "b", "top_k": 0},
        {"prompt": "c", "image": "broken.png"},
        "too long " * 5000,
        {"prompt": "d", "id": "00000"},
    )
    lines = batch(rows, "-o", "out", status=2).err.splitlines()
    assert lines[0] == "emu-gen: rows.jsonl has 5 faults:"
    causes = ["256 tokens", "top_k", "no picture", "positions", "00000.png is taken"]
    for number, (line, cause) in enumerate(zip(lines[1:], causes, strict=True), 2):
        assert line.startswith(f"- line {number}: ")
        assert cause in line
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "no folder"),
        (["-o", "rows.txt"], "cannot write"),
        (["-o", "out", "--guidance", "high"], "emu-gen: --guidance: must be"),
        (["-o", "out", "--task", "paint"], "emu-gen: --task: must be"),
        (["-o", "out", "--model", "./gone"], "--model: ./gone does not exist"),
        (["-o", "out", "--encoding", "hex"], "--encoding: must be a text encoding"),
        (["-o", "out", "--workers", 2], "Add --ray"),
        (["-o", "out", "--layout", "geneval", "--format", "jpg"], "reads PNG"),
    ],
)
def test_bad_options(batch, forbid_loading, arguments, words):
    forbid_loading()
    assert words in batch(write_prompts(2), *arguments, status=2).err


def test_a_failed_row_is_recorded_and_tried_again(batch, monkeypatch):
    rows, decode = write_rows("a", {"prompt": "b", "size": "48x32"}, "c"), ImageCodec.decode
    with monkeypatch.context() as patch:
        patch.setattr(
            ImageCodec,
            "decode",
            lambda s, image: 1 / 0 if image.grid == (2, 3) else decode(s, image),
        )
        run = batch(rows, "-o", "out", "--seed", 1, status=1)
    assert (run.report["done"], run.report["failed"]) == (2, 1)
    assert "00001.png failed" in run.err
    failed = manifest("out")["items"][1]
    assert failed["status"] == "failed"
    assert "division by zero" in failed["error"]
    assert failed["error"] in Path("out/index.html").read_text(encoding="utf-8")
    assert len(json.loads(Path("out", failed["tokens_file"]).read_text())) >= 6
    before = stamps("out")
    assert batch(rows, "-o", "out").report["made"] == 1
    assert before.items() < stamps("out").items()
    batch(rows, "-o", "clean", "--seed", 1)
    assert contents("out").keys() == contents("clean").keys()


def test_a_dry_run_checks_and_makes_nothing(batch, forbid_loading):
    forbid_loading()
    assert batch(write_prompts(3), "-o", "out", "--dry-run").report["missing"] == 3
    assert contents("out") == {}


def test_options_from_a_config_file(batch):
    write("set/c.yaml", "output: out\nn: 2\nseed: 4\nmetadata: no\nkeep: [note]\n")
    batch(write_rows({"prompt": "a", "note": 1}), "--config", "set/c.yaml")
    assert [item["seed"] for item in manifest("out")["items"]] == [4, 5]
    assert read_settings("out/00000_1.png") is None


def test_the_default_model_suits_every_row(monkeypatch, tiny):
    asked, find_model = [], sizing.find_model

    def on_the_tiny_model(options, task):
        asked.append(options.model or default_model(task))
        return find_model(ModelOptions(model=tiny))

    monkeypatch.setattr(sizing, "find_model", on_the_tiny_model)
    for rows in (["a"], ["a", {"prompt": "b", "task": "ask"}]):
        assert main(["batch", str(write_rows(*rows)), "-o", "out", "--dry-run"]) == 0
    assert asked == ["BAAI/Emu3.5-Image", "BAAI/Emu3.5"]


def test_a_given_encoding_is_used_with_no_guess(batch):
    rows = write("rows.txt", "una città è bella\n".encode("cp1252"))
    assert "not UTF-8" not in batch(rows, "-o", "out", "--encoding", "Windows-1252").err
    assert manifest("out")["items"][0]["prompt"] == "una città è bella"
    assert "no text file in utf8" in batch(rows, "-o", "out", "--encoding", "utf8", status=2).err


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("batch*")), ids=lambda path: path.name)
def test_the_examples_are_sound(batch, path):
    layout = "geneval" if "geneval" in path.name else "plain"
    run = batch(shutil.copy(path, "."), "-o", "out", "--layout", layout, "--dry-run")
    assert run.report["rows"] >= 2


def test_logprobs_put_each_answers_score_in_the_manifest(batch, tiny):
    def scores(folder):
        return [item.get("logprob") for item in manifest(folder)["items"]]

    command = ("--prompt", "a", "--seed", 1)
    batch(*command, "-o", "out")
    assert batch(*command, "-o", "out", "--logprobs", "-n", 2).report["made"] == 2
    pipeline, request = (
        Pipeline.load(str(tiny)),
        Request("a", seed=1, size="32x32", max_text_tokens=0, logprobs=True),
    )
    lone = [sum(pipeline.generate(request.variant(one)).logprobs) for one in range(4)]
    assert scores("out") == pytest.approx(lone[:2], abs=1e-3)
    assert f"logprob {scores('out')[1]:.2f}" in Path("out/index.html").read_text("utf-8")
    assert batch(*command, "-o", "out", "-n", 2).report["made"] == 0
    batch(*command, "-o", "varied", "--vary", "logprobs=true,false")
    assert scores("varied") == [pytest.approx(lone[0], abs=1e-3), None]
    batch(
        write("rows.csv", "prompt,logprobs\na,yes\n"), "-o", "grid", "--seed", 1, "--layout", "dpg"
    )
    assert scores("grid.batch") == [pytest.approx(lone, abs=1e-3)]
    assert "seeds 1, 2, 3, 4" in Path("grid.batch/index.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        ("prompt,CFG Scale\na,high", (), "line 2: CFG Scale: must be"),
        ("prompt,Strength\na,high", ("--column", "guidance=Strength"), "line 2: Strength: must be"),
        ("prompt,Width,Height\na,x,16", (), "line 2: Width: must be"),
        ("prompt,W,H\na,9000,16", ("--column", "width=W,height=H"), "line 2: W and H: this gives"),
        ("prompt,Task,Reference\na,t2i,rows.csv", (), "line 2: Reference: t2i takes no"),
        ("prompt,Name\na,x/y", ("--column", "id=Name"), "line 2: Name: names the row's files"),
        ("prompt,ID\na,x\nb,x", (), "line 3: ID: the name x.png is taken"),
        ("prompt,cfg,Guidance\na,1,2", (), "guidance is given twice, under cfg and Guidance"),
        ("prompt\na", ("--size", "9000x16"), "line 2: --size: this gives"),
        ("prompt,Size\na,16x16", ("--vary", "size=9000x16"), "line 2: --vary size: this gives"),
    ],
)
def test_an_error_names_a_column_as_the_file_does(batch, rows, options, words):
    assert words in batch(write("rows.csv", rows), "-o", "out", *options, status=2).err
