"""Diagonal decoding on the shared engine: batching, eviction and the fast paths change no id."""

from dataclasses import replace

import pytest
import torch

from emu_gen.checkpoint.convert import convert
from emu_gen.engine.sampling import Sampling
from emu_gen.sizes import Grid
from emu_gen.stream.rules import Rules
from tests.engines import CPU, checkpoint_of, finish, make_engine, make_spec, tokens_of


@pytest.fixture(scope="module")
def engine(tiny_flash):
    return make_engine(tiny_flash)


def spec_for(folder, grid=(4, 5), prompt="a fox", **changes):
    return make_spec(folder, prompt, rules=Rules(Grid(*grid), max_text_tokens=0), **changes)


def mixed(folder):
    return [
        spec_for(folder),
        spec_for(folder, seed=2),
        spec_for(folder, (7, 2), "a much longer prompt " * 20, guidance=5.0),
        spec_for(folder, (1, 6), codes=Sampling(512, temperature=2.0)),
        spec_for(folder, (1, 1), guidance=1.0),
        spec_for(folder, (3, 1), codes=Sampling(9, 0.8, 3.0)),
    ]


@pytest.mark.parametrize(("max_slots", "max_jobs"), [(10_000, 8), (10_000, 2), (700, 8)])
def test_the_ids_are_the_same_alone_and_in_any_batch(tiny_flash, engine, max_slots, max_jobs):
    alone = [tokens_of(engine, spec) for spec in mixed(tiny_flash)]
    assert alone[0] != alone[1]
    shared, jobs = make_engine(tiny_flash, max_slots=max_slots, max_jobs=max_jobs), []
    for spec in mixed(tiny_flash):
        jobs.append(shared.submit(spec))
        shared.step()
    finish(shared)
    assert [job.answer.tokens for job in jobs] == alone
    assert [job.usage.passes for job in jobs] == [sum(job.spec.rules.grid) - 1 for job in jobs]


@pytest.mark.slow
@pytest.mark.parametrize("after", [2, 6, 20])
def test_an_evicted_picture_goes_on_with_the_same_ids(tiny_flash, engine, after):
    spec, evicting = spec_for(tiny_flash, (12, 13)), make_engine(tiny_flash)
    evicting.scheduler.prefill_chunk = 37  # which ends inside a diagonal
    job = evicting.submit(spec)
    while job.usage.passes < after:
        evicting.step()
    evicting.scheduler.preempt(job)
    finish(evicting)
    assert job.answer.tokens == tokens_of(engine, spec)


def test_the_int8_cache_keeps_nearly_all_codes(tiny_flash, engine):
    spec = spec_for(tiny_flash, (3, 3), codes=Sampling(400, temperature=50.0))
    exact, rounded = (
        tokens_of(e, spec) for e in (engine, make_engine(tiny_flash, kv_cache="int8"))
    )
    assert sum(a != b for a, b in zip(exact, rounded, strict=True)) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [None, "int8", "int4", "fp8"])
def test_a_converted_model_gives_the_ids_of_quantising_while_loading(tiny_flash, tmp_path, scheme):
    convert(checkpoint_of(tiny_flash), tmp_path / "out", scheme, CPU.device)
    assert checkpoint_of(tmp_path / "out").family is checkpoint_of(tiny_flash).family
    spec = spec_for(tiny_flash)
    stored, loaded = (make_engine(f, quantize=scheme) for f in (tmp_path / "out", tiny_flash))
    assert tokens_of(stored, spec) == tokens_of(loaded, spec)


def test_only_the_codebooks_rows_of_the_heads_are_loaded(engine):
    heads = {n: t.shape for n, t in engine.runner.forward.model.named_buffers() if "head" in n}
    assert heads == {"code_head.weight": torch.Size([512, 2 * 64])}


def test_the_window_has_no_effect(tiny_flash, engine):
    spec = spec_for(tiny_flash)
    assert tokens_of(engine, replace(spec, window=16)) == tokens_of(engine, spec)
