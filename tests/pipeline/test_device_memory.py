"""What the pipeline does when the VQ network runs out of memory, and what `close` lets go of."""

import weakref
from dataclasses import replace

import pytest
import torch

from emu_gen import EmuError, ModelOptions, Pipeline, Request
from emu_gen.errors import DecodeError, OutOfMemoryError
from emu_gen.pipeline import Done
from emu_gen.stream.parser import parse

SHORT = Request("a", size="48x32", seed=1, max_text_tokens=0)
LONG = Request("b", size="96x96", seed=2, max_text_tokens=0, window=1)


@pytest.fixture
def pipeline(tiny):
    with Pipeline.load(ModelOptions(model=tiny, device="cpu")) as pipeline:
        yield pipeline


def run_out_while(condition, network, method, monkeypatch):
    """Returns a list that gets an item for each failure."""
    work, failures = getattr(network, method), []

    def failing(argument):
        if condition():
            failures.append(method)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return work(argument)

    monkeypatch.setattr(network, method, failing)
    return failures


def test_a_decode_takes_the_unused_cache_first_and_evicts_nobody(pipeline, monkeypatch):
    runner, expected = pipeline.engine.runner, pipeline.generate(SHORT).images[0].tobytes()
    runner.reserve(50_000)
    monkeypatch.setattr(pipeline.engine.scheduler, "preempt", pytest.fail)
    network = pipeline.codec.network
    failures = run_out_while(lambda: runner.slots == 50_000, network, "decode", monkeypatch)
    assert pipeline.generate_all([SHORT, LONG])[0].images[0].tobytes() == expected
    assert len(failures) == 1


def test_a_decode_evicts_other_jobs_which_still_give_the_same_ids(pipeline, monkeypatch):
    requests = [SHORT, *[replace(LONG, prompt="b" * 900, seed=seed) for seed in (2, 3, 4)]]
    expected = [result.tokens for result in pipeline.generate_all(requests)]
    scheduler, network = pipeline.engine.scheduler, pipeline.codec.network
    failures = run_out_while(lambda: scheduler.running, network, "decode", monkeypatch)
    assert [result.tokens for result in pipeline.generate_all(requests)] == expected
    assert failures


def test_a_decode_that_never_fits_ends_and_keeps_the_tokens(pipeline, monkeypatch):
    run_out_while(lambda: True, pipeline.codec.network, "decode", monkeypatch)
    with pytest.raises(DecodeError, match="out of memory") as caught:
        pipeline.generate(SHORT)
    assert parse(caught.value.tokens, pipeline.checkpoint.vocabulary)[0].grid == (2, 3)


def test_a_reference_gets_the_caches_memory_too(pipeline, monkeypatch):
    runner, photo = pipeline.engine.runner, pipeline.generate(SHORT).images[0].rotate(90)
    runner.reserve(50_000)
    network = pipeline.codec.network
    failures = run_out_while(lambda: runner.slots == 50_000, network, "encode", monkeypatch)
    edit = {"task": "x2i", "area": 32 * 32, "max_text_tokens": 0}
    assert isinstance(list(pipeline.stream(Request("a", images=[photo], **edit)))[-1], Done)
    assert len(failures) == 1


def test_a_preview_takes_no_memory_from_running_jobs(pipeline, monkeypatch):
    key = pipeline.submit(LONG)
    while pipeline.preview(key) is None:
        pipeline.step()
    slots = pipeline.engine.runner.slots
    failures = run_out_while(lambda: True, pipeline.codec.network, "decode", monkeypatch)
    with pytest.raises(OutOfMemoryError, match="preview"):
        pipeline.preview(key)
    assert (len(failures), pipeline.waiting, pipeline.engine.runner.slots) == (1, [], slots)


def test_closing_lets_go_of_every_tensor_while_the_pipeline_is_still_held(pipeline):
    pipeline.submit(LONG)
    pipeline.step()
    forward = pipeline.engine.runner.forward
    held = [*forward.model.buffers(), forward.cache.layers[0].keys, pipeline.codec.network]
    watched = [weakref.ref(one) for one in held]
    del forward, held
    pipeline.close()
    assert not any(one() is not None for one in watched)
    assert (pipeline.active, pipeline.step()) == (0, [])
    with pytest.raises(EmuError, match="closed"):
        pipeline.submit(SHORT)
