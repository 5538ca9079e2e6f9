"""What BAAI's own code generates from the small checkpoint, through the whole pipeline."""

import functools
from dataclasses import replace

import pytest
import torch

from emu_gen import ModelOptions, Pipeline, Request
from emu_gen.bench.measure import peak_bytes
from emu_gen.engine import runner
from emu_gen.engine.work import Feed, Work
from tests.checkpoints import read_data
from tests.kernels import interpreted
from tests.runs import assert_matches, assert_wavefronts_match, plan_for
from tests.systems import needs_compiler

RUNS = read_data("runs.json")
each_run = pytest.mark.parametrize("run", RUNS, ids=[run["name"] for run in RUNS])


@functools.cache
def load(folder, **options):
    return Pipeline.load(ModelOptions(model=folder, dtype="float32", **options))


@each_run
def test_serial_ids_pixels_and_scores(small, run, monkeypatch):
    tops, sample = [], runner.sample

    def watch(scores, *rest):
        if scores.shape[1] == 131_072:
            tops.append(scores[0].log_softmax(0).topk(3))
        return sample(scores, *rest)

    monkeypatch.setattr(runner, "sample", watch)
    pipeline = load(small, device="cpu")
    assert_matches(pipeline.generate(plan_for(pipeline, run, window=1)), run)
    for top, (codes, values) in zip(tops, run["top3_per_visual_token"], strict=True):
        assert top.indices.tolist() == codes
        # The file rounds to four places, which adds half of the last.
        torch.testing.assert_close(top.values, torch.tensor(values), atol=1.5e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"device": "cpu"},
        {"device": "cpu", "compile": True},
        pytest.param({"device": "cuda", "compile": True}, marks=pytest.mark.gpu),
    ],
    ids=["eager", "compiled", "gpu"],
)
def test_all_together_with_windows_and_with_lags(small, options):
    pipeline = load(small, **options)
    results = pipeline.generate_all(plan_for(pipeline, run, window=3) for run in RUNS)
    for result, run in zip(results, RUNS, strict=True):
        assert_matches(result, run)
    assert_wavefronts_match(pipeline)
    assert all(check.passed for check in pipeline.engine.runner.checks)
    compiled = pipeline.engine.runner.forward.compiled
    assert (compiled is not None and compiled.failure is None) == ("compile" in options)


@pytest.mark.slow
def test_lags_with_the_attention_kernel(small, monkeypatch):
    pipeline = load(small, device="cpu")
    monkeypatch.setattr(pipeline.engine.runner.forward, "kernel", True)
    with interpreted():
        assert_wavefronts_match(pipeline)


@pytest.mark.slow
def test_lags_on_two_processes(small):
    options = ModelOptions(model=small, device="cpu", tensor_parallel=2)
    with Pipeline.load(options) as pipeline:
        assert_wavefronts_match(pipeline)


@needs_compiler
def test_compiling_changes_no_sampled_id_and_copies_no_cache(small):
    request = Request("a fox", size="48x32", seed=5, max_text_tokens=3, window=4)
    compiled = load(small, device="cpu", compile=True)
    with torch.compiler.set_stance("fail_on_recompile"):  # loading has compiled all there is
        found = compiled.generate(request).tokens
        compiled.generate(replace(request, window=None, lag=1))
    assert found == load(small, device="cpu").generate(request).tokens
    assert compiled.engine.runner.forward.compiled.failure is None

    compiled.engine.runner.reserve(100_000)
    one_layer = compiled.engine.runner.forward.cache.layers[0].keys.nbytes
    work = Work([Feed([1, 2, 3], 90_000, 0)])
    assert peak_bytes(lambda: compiled.engine.runner.run([work]), "cpu") < one_layer / 100
