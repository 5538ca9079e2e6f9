"""The one rule behind every optimisation: in float32, a seed gives the same ids."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from emu_gen.engine.sampling import Sampling
from emu_gen.engine.work import Feed
from emu_gen.errors import DoesNotFitError, OutOfMemoryError
from emu_gen.sizes import Grid
from emu_gen.stream.parser import parse
from emu_gen.stream.rules import Rules
from tests.engines import checkpoint_of, finish, make_engine, make_spec, tokens_of


@pytest.fixture(scope="module")
def engine(tiny):
    return make_engine(tiny)


def fed(engine, monkeypatch):
    """The feeds of each pass from now on."""
    passes, run = [], engine.runner.run

    def record(works):
        passes.append([feed for work in works for feed in work.feeds if feed.tokens])
        return run(works)

    monkeypatch.setattr(engine.runner, "run", record)
    return passes


def test_a_seed_fixes_the_ids(tiny, engine):
    first, again, other = (tokens_of(engine, make_spec(tiny, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


@settings(max_examples=12)
@given(
    grid=st.tuples(st.integers(1, 4), st.integers(1, 5)),
    window=st.none() | st.integers(2, 40),
    guidance=st.sampled_from([0.0, 1.0, 2.0]),
    seed=st.integers(0, 2**64 - 1),
)
def test_any_window_gives_the_serial_ids(tiny, engine, grid, window, guidance, seed):
    rules = Rules(Grid(*grid), needs_image=False, max_images=2, max_text_tokens=1)
    spec = make_spec(tiny, rules=rules, guidance=guidance, seed=seed)
    assert tokens_of(engine, replace(spec, window=window)) == tokens_of(engine, spec)


def test_guesses_hold_and_fail_in_these_tests(tiny, engine):
    """Otherwise the test above would say nothing about settling or rolling back."""
    [job] = finish(engine, make_spec(tiny, grid=(6, 6), window=64))
    assert 2 + 2 < job.usage.passes < 2 + 36


def test_no_pass_is_spent_on_a_forced_token(tiny, engine):
    [job] = finish(engine, make_spec(tiny, grid=(3, 4)))
    assert job.usage.passes == 2 + 12
    assert len(job.answer.tokens) == 2 + Grid(3, 4).tokens


def test_a_window_never_feeds_more_than_its_size(tiny, engine, monkeypatch):
    passes = fed(engine, monkeypatch)
    finish(engine, make_spec(tiny, grid=(9, 3), window=8))
    assert max(len(feed.tokens) for feeds in passes[1:] for feed in feeds) == 8


def test_a_right_reference_settles_a_whole_window(tiny, engine):
    spec = make_spec(tiny, rules=Rules(Grid(4, 5), max_text_tokens=0))
    tokens = tokens_of(engine, spec)
    [image] = parse(tokens, checkpoint_of(tiny).vocabulary)
    [job] = finish(engine, replace(spec, window=64, reference=image))
    assert (job.answer.tokens, job.usage.passes) == (tokens, 1)


def test_the_unconditional_branch_gets_the_images_and_no_text(tiny, engine):
    v = checkpoint_of(tiny).vocabulary
    spec = make_spec(tiny, rules=Rules(Grid(1, 2), False, max_images=2, max_text_tokens=3))
    [job] = finish(engine, spec)
    size, tokens = Grid(1, 2).tokens, job.answer.tokens
    starts = [n for n, token in enumerate(tokens) if token == v.image_start]
    assert starts[0] > 0 and starts[1] > starts[0] + size
    images = [token for start in starts for token in tokens[start : start + size]]
    assert job.branches[1].tokens == [*spec.prompt.unconditional, *images]


def mixed(tiny):
    return [
        make_spec(tiny, "a fox", (3, 3), window=4),
        make_spec(tiny, "a much longer prompt " * 20, (2, 6), seed=2, guidance=5.0),
        make_spec(tiny, "a fox", (3, 3), seed=3, window=None, codes=Sampling(9, 0.8, 3.0)),
        make_spec(tiny, "why?", rules=Rules(None, False, max_images=0, max_text_tokens=9)),
        make_spec(tiny, "any size", rules=Rules(None, max_text_tokens=0, size_digits=1), window=9),
        make_spec(tiny, "unguided", (2, 2), guidance=1.0),
    ]


@pytest.mark.parametrize(("max_slots", "max_jobs"), [(10_000, 8), (10_000, 2), (620, 8)])
def test_batching_changes_no_id(tiny, engine, max_slots, max_jobs):
    alone = [tokens_of(engine, spec) for spec in mixed(tiny)]
    shared, jobs = make_engine(tiny, max_slots=max_slots, max_jobs=max_jobs), []
    for spec in mixed(tiny):  # each joins while the others are under way
        jobs.append(shared.submit(spec))
        shared.step()
        shared.step()
    finish(shared)
    assert [job.answer.tokens for job in jobs] == alone
    assert shared.runner.forward.cache.slots <= max_slots
    assert shared.usage.passes < sum(job.usage.passes for job in jobs)


def test_a_long_prompt_is_fed_in_chunks_beside_running_jobs(tiny, monkeypatch):
    engine = make_engine(tiny)
    running = engine.submit(make_spec(tiny))
    engine.step()
    passes = fed(engine, monkeypatch)
    long = engine.submit(make_spec(tiny, "word " * 200))
    while not long.prefilled:
        engine.step()
    assert running.usage.passes == len(passes) >= 4
    assert max(len(feed.tokens) for feeds in passes for feed in feeds) == 256


@pytest.mark.parametrize("max_jobs", [1, 2, 8])
def test_a_shared_prompt_is_computed_once(tiny, engine, monkeypatch, max_jobs):
    specs = [make_spec(tiny, "shared", (2, 2), seed=seed) for seed in range(5)]
    alone = [tokens_of(engine, spec) for spec in specs]
    shared = make_engine(tiny, max_jobs=max_jobs)
    passes = fed(shared, monkeypatch)
    assert [job.answer.tokens for job in finish(shared, *specs)] == alone
    assert sum(feed.cached == 0 for feeds in passes for feed in feeds) == 2


def test_a_prompt_that_was_overwritten_is_computed_again(tiny):
    engine, first = make_engine(tiny), make_spec(tiny, "first")
    tokens = tokens_of(engine, first)
    stopped = engine.submit(make_spec(tiny, "other words " * 50))
    engine.step()
    engine.cancel(stopped)
    assert tokens_of(engine, first) == tokens


def test_cancelling_the_job_that_prefills_for_others_harms_none(tiny, engine):
    spec = make_spec(tiny, "word " * 100)
    expected, shared = tokens_of(engine, spec), make_engine(tiny)
    donor, heir = shared.submit(replace(spec, seed=9)), shared.submit(spec)
    shared.step()
    shared.cancel(donor)
    finish(shared)
    assert heir.answer.tokens == expected


def test_an_open_ended_answer_is_capped_to_the_cache(tiny):
    engine = make_engine(tiny, max_slots=300)
    spec = make_spec(tiny, rules=Rules(Grid(3, 3), False, max_images=None, max_text_tokens=1))
    [job] = finish(engine, replace(spec, window=8))
    assert job.answer.ended == "context" and job.answer.images >= 2
    assert engine.runner.forward.cache.slots <= 300


def test_a_request_larger_than_the_cache_is_refused(tiny):
    with pytest.raises(DoesNotFitError, match='kv_cache="int8"'):
        make_engine(tiny, max_slots=200).submit(make_spec(tiny, grid=(10, 10)))


def test_running_out_of_memory_makes_the_newest_job_wait(tiny, engine, monkeypatch):
    expected, shared = tokens_of(engine, make_spec(tiny)), make_engine(tiny)
    old = shared.submit(make_spec(tiny))
    for _ in range(5):
        shared.step()
    new, run = shared.submit(make_spec(tiny, "new")), shared.runner.run

    def tight(works):
        samples = run(works)
        if len(works) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return samples

    monkeypatch.setattr(shared.runner, "run", tight)
    finish(shared)
    assert old.answer.tokens == expected
    assert new.answer.tokens == tokens_of(engine, make_spec(tiny, "new"))


def test_a_job_that_runs_out_of_memory_alone_fails(tiny, monkeypatch):
    def full(works):
        raise torch.OutOfMemoryError("CUDA out of memory")

    engine = make_engine(tiny)
    monkeypatch.setattr(engine.runner, "run", full)
    job = engine.submit(make_spec(tiny))
    finish(engine)
    assert isinstance(job.error, OutOfMemoryError)


def test_a_header_is_sampled_with_the_settings_of_the_codes(tiny, engine):
    def sizes(codes, text):
        rules = Rules(None, max_text_tokens=0, size_digits=1)
        specs = [make_spec(tiny, rules=rules, seed=n, codes=codes, text=text) for n in range(6)]
        return {job.answer.grammar.grid for job in finish(engine, *specs)}

    greedy, warm = Sampling(1), Sampling(400, temperature=9.0)
    assert len(sizes(codes=greedy, text=warm)) == 1
    assert len(sizes(codes=warm, text=greedy)) > 1


def test_scores_that_are_not_finite_fail_the_job_with_advice(tiny):
    engine = make_engine(tiny)
    engine.runner.forward.model.norm.weight.fill_(torch.nan)
    job = engine.submit(make_spec(tiny))
    finish(engine)
    assert "not finite" in str(job.error)


def test_attention_reads_only_the_used_slots(tiny):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not op.is_view and "_." not in str(op):
                sizes.append(result.numel())
            if "attention" in str(op):
                sizes.extend(arg.numel() for arg in args[:3])
            return result

    runner, seen = make_engine(tiny).runner, []
    for slots in (100, 100_000):
        runner.reserve(slots)
        sizes = []
        with torch.inference_mode(), Sizes():
            runner.forward([Feed([1, 2, 3], 1, 0)])
        seen.append(sizes)
    assert seen[0] == seen[1] != []
