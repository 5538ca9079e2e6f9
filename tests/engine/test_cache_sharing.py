"""How jobs share the KV cache: growth, eviction, and who waits for whom."""

from dataclasses import replace

import pytest

from emu_gen.model.cache import whole_steps
from emu_gen.sizes import Grid
from emu_gen.stream.rules import Rules
from tests.engines import finish, make_engine, make_spec, tokens_of


def story(tiny, images, **changes):
    rules = Rules(Grid(4, 5), False, max_images=images, max_text_tokens=1)
    return make_spec(tiny, rules=rules, window=8, **changes)


def test_longer_prompts_do_not_resize_the_cache(tiny):
    engine = make_engine(tiny, max_slots=100_000)
    finish(engine, make_spec(tiny, grid=(1, 2)))
    size = engine.runner.slots
    for length in (1, 50, 200):
        finish(engine, make_spec(tiny, "a fox" + "x" * length, grid=(1, 2)))
    assert engine.runner.slots == size


@pytest.mark.parametrize("after", [1, 3, 9])
def test_an_evicted_job_goes_on_with_the_same_ids(tiny, after):
    engine, spec = make_engine(tiny), story(tiny, 3)
    expected, job = tokens_of(engine, spec), engine.submit(spec)
    for _ in range(after):
        engine.step()
    while engine.release_memory():
        pass
    assert engine.runner.slots <= whole_steps(1) and not engine.scheduler.running
    finish(engine)
    assert job.answer.tokens == expected


def test_a_cache_that_grew_is_given_back(tiny):
    engine = make_engine(tiny, max_slots=100_000)
    finish(engine, *(make_spec(tiny, "word " * 100 + str(n), (1, 1)) for n in range(8)))
    grown = engine.runner.slots
    assert engine.release_memory() and engine.runner.slots < grown


def test_a_small_job_overtakes_one_that_has_no_room(tiny):
    large = make_spec(tiny, grid=(12, 12))
    engine = make_engine(tiny, max_slots=sum(large.lengths.slots(large.lengths.room(10_000))) + 300)
    first, second = (engine.submit(replace(large, seed=n)) for n in (1, 2))
    engine.step()
    small = engine.submit(make_spec(tiny, grid=(1, 1)))
    while not small.done:
        engine.step()
    assert not first.done and second.usage.passes == 0


def test_a_stream_of_small_jobs_does_not_starve_a_large_one(tiny):
    large, small = make_spec(tiny, grid=(12, 12), window=64), make_spec(tiny, grid=(2, 2))
    engine = make_engine(tiny, max_slots=sum(large.lengths.slots(large.lengths.room(10_000))) + 10)
    engine.submit(small)
    engine.step()
    job = engine.submit(large)
    for seed in range(30):
        engine.submit(replace(small, seed=seed))
        engine.step()
    assert job.usage.passes > 0


def test_a_job_waits_for_one_picture_of_a_story_at_most(tiny, monkeypatch):
    monkeypatch.setattr("emu_gen.engine.job.TEXT_RESERVE", 3)
    spec, other = story(tiny, 4), make_spec(tiny, "word " * 20, grid=(1, 1))
    expected = tokens_of(make_engine(tiny), spec)
    engine = make_engine(tiny, max_slots=sum(spec.lengths.slots(spec.lengths.room(10_000))) + 1)
    long = engine.submit(spec)
    engine.step()
    short = engine.submit(other)
    while not short.usage.passes:
        engine.step()
    assert long.answer.images == 1
    finish(engine)
    assert long.answer.tokens == expected
