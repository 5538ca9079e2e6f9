"""That the benchmark measures the right things. What it finds is no business of a test."""

import json
import math
import sys
from dataclasses import replace

import pytest
import torch

import emu_gen.bench
from emu_gen import ModelOptions
from emu_gen.bench import peers, shapes, speed
from emu_gen.bench.baseline import DiagonalBaseline, RasterBaseline
from emu_gen.bench.model import GUIDANCE, BenchModel
from emu_gen.bench.report import Figure
from emu_gen.cli.main import main
from emu_gen.engine.methods.diagonal import rows_of
from emu_gen.engine.sampling import Sampling
from emu_gen.engine.work import Feed
from emu_gen.model.config import ModelConfig
from emu_gen.sizes import Grid
from emu_gen.stream.rules import Rules
from tests.checkpoints import read_data
from tests.cli.commands import refuses, reports
from tests.engines import CPU, checkpoint_of, make_engine, make_runner, make_spec, tokens_of


def test_the_full_shape_is_the_released_one_and_a_pass_reads_65_gb():
    config = read_data("full-size.json")["model"]["config"]
    assert shapes.SHAPES["full"] == ModelConfig.from_dict(config, 131_072)
    model = BenchModel(ModelOptions(device="cpu", dtype="bfloat16"), "full")
    layers = sum(
        math.prod(shape)
        for name, shape in read_data("full-size.json")["model"]["tensors"].items()
        if "_proj" in name
    )
    assert speed.pass_bytes(model, 2000) == 2 * (layers + 131_072 * 5120) + 4000 * 256 * 1024


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("folder", ["tiny", "tiny_flash"])
def test_no_two_layers_of_a_random_model_share_memory(request, folder, quantize):
    config = checkpoint_of(request.getfixturevalue(folder)).config
    model = shapes.random_model(config, replace(CPU, quantize=quantize))
    buffers = list(model.buffers())
    assert not any(buffer.is_meta for buffer in buffers)
    assert len({buffer.data_ptr() for buffer in buffers}) == len(buffers)


@torch.inference_mode()
def test_the_baseline_computes_what_we_do_from_the_same_memory(tiny):
    runner, ids = make_runner(tiny), [5, 600, 7, 800]
    runner.reserve(10)
    model, hidden = runner.forward.model, runner.forward([Feed(ids, 1, 0)])[-1:]
    baseline = RasterBaseline(model)
    theirs, _ = baseline.logits(ids[3:], baseline.logits(ids[:3])[1])
    ours = torch.cat([model.text_logits(hidden), model.code_logits(hidden)], 1)[0]
    torch.testing.assert_close(theirs, ours, atol=2e-5, rtol=0)
    weight = baseline._model.model.layers[0].self_attn.q_proj.weight
    assert weight.data_ptr() == model.layers[0].qkv.weight.data_ptr()


@pytest.mark.parametrize("grid", [Grid(3, 5), Grid(5, 2), Grid(1, 3), Grid(3, 1)], ids=str)
def test_the_diagonal_baseline_draws_our_greedy_picture(tiny_flash, grid):
    engine, vocabulary = make_engine(tiny_flash), checkpoint_of(tiny_flash).vocabulary
    rules = Rules(grid, max_text_tokens=0)
    spec = make_spec(tiny_flash, rules=rules, guidance=GUIDANCE, codes=Sampling(1))
    tokens = tokens_of(engine, spec)
    header = tokens[: tokens.index(vocabulary.header_end) + 1]
    codes = [token for token in tokens if token >= vocabulary.first_code]
    baseline = DiagonalBaseline(engine.runner.forward.model)
    theirs = baseline.diagonals([[*prompt, *header] for prompt in spec.prompts], grid, top_k=1)
    assert list(theirs) == [
        [codes[row * grid.columns + diagonal - row] for row in rows_of(grid, diagonal)]
        for diagonal in range(sum(grid) - 1)
    ]


def test_a_line_marks_projections_and_misses():
    missed = Figure("a", "first", 2.0, "×", ("≥", 2.5))
    assert missed.line() == "        2 ×        first (target ≥ 2.5: MISSED)"
    assert json.dumps(missed.to_json()["met"]) == "false"
    projected = Figure("b", "second", 17.0, "s", kind="projected")
    assert projected.line() == "       17 s        second (projected)"


def test_each_figure_is_printed_before_the_next_is_measured(tiny, capsys, monkeypatch):
    def figures(options):
        yield Figure("auto.against_serial", "the first figure", 2.0, "×")
        assert "the first figure (target ≤ 1.05: MISSED)" in capsys.readouterr().out
        yield Figure("second", "the second figure", 1.0)

    monkeypatch.setattr("emu_gen.bench.guessing.figures", figures)
    assert main(["bench", "--model", str(tiny), "--device", "cpu", "--only", "windows"]) == 0
    assert capsys.readouterr().out.split() == ["1", "the", "second", "figure"]


@pytest.mark.slow
def test_it_runs_on_a_checkpoint(tiny, capsys, monkeypatch):
    monkeypatch.setattr(speed, "bandwidth", lambda device: 1e10)  # which takes a gigabyte
    options = "--only", "start,baseline,passes", "--size", "32x32", "--context", 20
    rows = reports(capsys, "bench", "--model", tiny, "--device", "cpu", *options)["rows"]
    labels = {row["id"]: row["label"] for row in rows}
    assert len(labels) == len(rows) == len(set(labels.values()))
    projected = {row["label"] for row in rows if row["kind"] == "projected"}
    assert projected == {x for x in labels.values() if "1024×1024" in x or "512×512" in x} != set()
    assert labels["memory.peak"] == "peak memory of a 2*2 edit, float32"


@pytest.mark.slow
def test_a_diagonal_shape_is_set_beside_its_baseline_and_raster_order(
    tiny, tiny_flash, capsys, monkeypatch
):
    monkeypatch.setattr(speed, "bandwidth", lambda device: 1e10)
    for name, folder in (("medium", tiny), ("medium-flash", tiny_flash)):
        monkeypatch.setitem(shapes.SHAPES, name, checkpoint_of(folder).config)
    monkeypatch.setattr(BenchModel, "vocabulary", checkpoint_of(tiny).vocabulary)
    options = "--only", "baseline,passes,windows", "--size", "32x48", "--context", 20
    shape = "--shape", "medium-flash", "--device", "cpu", "--quantize", "int8"
    rows = reports(capsys, "bench", *shape, *options)["rows"]
    found = {row["id"]: row["value"] for row in rows}
    assert found["picture.against_baseline"] == found["baseline.picture"] / found["picture"]
    assert found["picture.against_raster"] == found["picture.raster"] / found["picture"]
    assert not any("window" in row["label"] for row in rows)


def test_llama_cpp_is_timed_on_the_same_shape(tiny, capsys, monkeypatch):
    pytest.importorskip("llama_cpp"), pytest.importorskip("gguf")
    monkeypatch.setattr(peers, "ROWS", (2, 16))
    options = "--only", "peers", "--quantize", "int4", "--context", 20
    report = reports(capsys, "bench", "--model", tiny, "--device", "cpu", *options)
    found = {row["id"]: row["value"] for row in report["rows"]}
    ratio = found["llama.pass.16"] / found["pass.rows.16"]
    assert found["llama.ratio.16"] == pytest.approx(ratio)
    assert found["llama.memory"] < found["pass.memory"]  # it loads no torch


@pytest.mark.slow
def test_peers_says_what_it_needs(tiny, capsys, monkeypatch):
    arguments = ["bench", "--model", str(tiny), "--device", "cpu", "--only", "peers"]
    assert reports(capsys, *arguments)["rows"][0]["detail"] == "needs --quantize int8 or int4"
    monkeypatch.setitem(sys.modules, "emu_gen.bench.llama", None)
    monkeypatch.delattr(emu_gen.bench, "llama", raising=False)
    assert main([*arguments, "--quantize", "int8"]) == 1
    assert "pip install llama-cpp-python gguf" in capsys.readouterr().out


@pytest.mark.slow
def test_the_demo_needs_a_third_of_the_passes_at_window_32(capsys, monkeypatch):
    monkeypatch.setattr("emu_gen.bench.guessing._SEEDS", 3)
    report = reports(capsys, "bench", "--model", "demo", "--device", "cpu", "--only", "windows")
    [row] = [row for row in report["rows"] if row["id"] == "codes_a_pass.32"]
    assert row["value"] >= 3 and row["met"]  # a count, so the same on any machine


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--only", "all"], "--only"), (["--shape", "full", "--model", "demo"], "not both")],
)
def test_bad_options(capsys, options, message):
    assert message in refuses(capsys, "bench", *options)


@pytest.mark.slow
def test_a_lag_is_set_beside_serial_sampling(tiny, capsys, monkeypatch):
    monkeypatch.setattr(speed, "bandwidth", lambda device: 1e10)
    options = "--only", "passes", "--size", "80x32", "--context", 20
    rows = reports(capsys, "bench", "--model", tiny, "--device", "cpu", *options)["rows"]
    found = {row["id"]: row["value"] for row in rows}
    assert found["picture.lag.4.against_serial"] == found["picture"] / found["picture.lag.4"]
    assert "picture.lag.8" not in found  # which would be raster order
