"""That the benchmark measures the right things. What it finds is no business of a test."""

import json
import math
from dataclasses import replace

import pytest
import torch

from emu_gen import ModelOptions
from emu_gen.bench import shapes, speed
from emu_gen.bench.baseline import Baseline
from emu_gen.bench.report import Row, table
from emu_gen.bench.subject import Subject
from emu_gen.engine.work import Feed
from emu_gen.model.config import ModelConfig
from tests.checkpoints import read_data
from tests.cli.commands import refuses, reports
from tests.engines import CPU, checkpoint_of, make_runner


def test_the_full_shape_is_the_released_one_and_a_pass_reads_65_gb():
    config = read_data("full-size.json")["model"]["config"]
    assert shapes.SHAPES["full"] == ModelConfig.from_dict(config, 131_072)
    subject = Subject(ModelOptions(device="cpu", dtype="bfloat16"), "full")
    layers = sum(
        math.prod(shape)
        for name, shape in read_data("full-size.json")["model"]["tensors"].items()
        if "_proj" in name
    )
    assert speed.pass_bytes(subject, 2000) == 2 * (layers + 131_072 * 5120) + 4000 * 256 * 1024


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_no_two_layers_of_a_random_model_share_memory(tiny, quantize):
    model = shapes.random_model(checkpoint_of(tiny).config, replace(CPU, quantize=quantize))
    buffers = list(model.buffers())
    assert not any(buffer.is_meta for buffer in buffers)
    assert len({buffer.data_ptr() for buffer in buffers}) == len(buffers)


@torch.inference_mode()
def test_the_baseline_computes_what_we_do_from_the_same_memory(tiny):
    runner, ids = make_runner(tiny), [5, 600, 7, 800]
    runner.reserve(10)
    model, hidden = runner.forward.model, runner.forward([Feed(ids, 1, 0)])[-1:]
    baseline = Baseline(model)
    theirs, _ = baseline.logits(ids[3:], baseline.logits(ids[:3])[1])
    ours = torch.cat([model.text_logits(hidden), model.code_logits(hidden)], 1)[0]
    torch.testing.assert_close(theirs, ours, atol=2e-5, rtol=0)
    weight = baseline._model.model.layers[0].self_attn.q_proj.weight
    assert weight.data_ptr() == model.layers[0].qkv.weight.data_ptr()


def test_the_table_marks_projections_and_misses():
    rows = [Row("a", 2.0, "×", ("≥", 2.5)), Row("b", 17.0, "s", kind="projected")]
    assert table(rows).splitlines()[2:] == [
        "  a        2 ×          target ≥ 2.5: MISSED",
        "  b       17 s          projected",
    ]
    assert json.dumps(rows[0].to_json()["met"]) == "false"


def test_it_runs_on_a_checkpoint(tiny, capsys, monkeypatch):
    monkeypatch.setattr(speed, "bandwidth", lambda device: 1e10)  # which takes a gigabyte
    options = "--only", "start,baseline,passes", "--size", "32x32", "--context", 20
    report = reports(capsys, "bench", "--model", tiny, "--device", "cpu", *options)
    rows = {row["measure"]: row for row in report["rows"]}
    assert all(row["value"] is not None and row["value"] >= 0 for row in rows.values())
    baseline, ours = rows["sampling a 2*2 picture"], rows["sampling a 2*2 picture, serial"]
    assert rows["that against the baseline"]["value"] == baseline["value"] / ours["value"]
    projected = {name for name, row in rows.items() if row["kind"] == "projected"}
    assert projected == {name for name in rows if "1024×1024" in name} != set()
    assert "peak memory of a 2*2 edit, float32" in rows


def test_the_demo_needs_a_third_of_the_passes_at_window_32(capsys, monkeypatch):
    monkeypatch.setattr("emu_gen.bench.guessing._SEEDS", 3)
    report = reports(capsys, "bench", "--model", "demo", "--device", "cpu", "--only", "windows")
    [row] = [row for row in report["rows"] if row["measure"] == "codes a pass at window 32"]
    assert row["value"] >= 3  # a count, so the same on any machine


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--only", "all"], "--only"), (["--shape", "full", "--model", "demo"], "not both")],
)
def test_bad_options(capsys, options, message):
    assert message in refuses(capsys, "bench", *options)
