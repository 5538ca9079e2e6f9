"""Groups of jobs and sets of adapters take turns, and no job's tokens depend on it."""

import itertools
import random
from dataclasses import replace

import pytest

from emu_gen.checkpoint.adapter_set import NO_ADAPTERS, read_adapter_set
from emu_gen.engine import scheduler
from emu_gen.options import ModelOptions
from emu_gen.sizes import Grid
from emu_gen.stream.rules import Rules
from tests.checkpoint.test_switching import noise_adapter
from tests.engines import checkpoint_of, finish, make_engine, make_spec, tokens_of


def engine_for(tiny, jobs):
    engine = make_engine(tiny)
    engine.scheduler.max_jobs = jobs
    return engine


@pytest.fixture(scope="module")
def sets(tiny):
    given = [noise_adapter(tiny, rank=2), noise_adapter(tiny, seed=1)]
    return [
        NO_ADAPTERS,
        *(read_adapter_set(one, checkpoint_of(tiny), ModelOptions()) for one in given),
    ]


def starts(engine, names):
    """Runs the engine to its end. Returns the job's name for each start, or start again."""
    order, before = [], list(engine.scheduler.running)
    admit = engine.scheduler.admit

    def admitting(most):
        admit(most)
        order.extend(names[job] for job in engine.scheduler.running if job not in before)
        before[:] = engine.scheduler.running

    engine.scheduler.admit = admitting
    finish(engine)
    return "".join(order)


@pytest.mark.parametrize("jobs", [1, 6])
def test_the_first_job_of_each_group_comes_before_the_second_of_any(tiny, jobs):
    engine, spec = engine_for(tiny, jobs), make_spec(tiny, grid=(1, 2))
    assert starts(engine, {engine.submit(spec, name): name for name in "aaabbc"}) == "abcaba"


def test_the_largest_group_makes_room_and_no_more_than_is_needed(tiny):
    engine, spec = engine_for(tiny, 5), make_spec(tiny, grid=(3, 3), window=1)
    jobs = [engine.submit(replace(spec, seed=n), name) for n, name in enumerate("aabbb")]
    for _ in range(3):
        engine.step()
    jobs.append(engine.submit(replace(spec, seed=5), "c"))
    engine.step()
    assert engine.scheduler.waiting == [jobs[4]]
    finish(engine)
    assert jobs[4].answer.tokens == tokens_of(engine, replace(spec, seed=4))


def test_one_story_gives_way_for_one_request(tiny):
    rules = Rules(Grid(2, 2), False, max_images=2, max_text_tokens=0)
    engine, story = engine_for(tiny, 3), make_spec(tiny, rules=rules, window=1)
    names = {engine.submit(story, name): name for name in "abc"}
    names[engine.submit(make_spec(tiny, grid=(1, 1)), "d")] = "d"
    assert starts(engine, names) == "abcda"


def test_a_group_that_lacks_cache_does_not_restart_another_again_and_again(tiny):
    spec = make_spec(tiny, grid=(3, 3), window=1)
    slots = sum(spec.lengths.slots(spec.lengths.room(10_000)))
    large = make_spec(tiny, "word " * 20, grid=(3, 3))
    room = max(2 * slots, sum(large.lengths.slots(large.lengths.room(10_000)))) + 1
    engine = make_engine(tiny, max_slots=room)
    names = {engine.submit(replace(spec, seed=n), "a"): "a" for n in range(2)}
    engine.step()
    assert len(engine.scheduler.running) == 2
    names[engine.submit(large, "b")] = "b"
    assert starts(engine, names) == "ba"


def test_sets_take_whole_turns_and_a_steady_stream_starves_none(tiny, sets, monkeypatch):
    monkeypatch.setattr(scheduler, "ADAPTER_TURN", 4)
    engine, order = engine_for(tiny, 4), []
    long, short = make_spec(tiny, grid=(4, 4)), make_spec(tiny, grid=(1, 1))
    for _ in range(20):
        engine.submit(short, "stream")
    for one in sets[1:]:
        engine.submit(replace(long, adapters=one), one)
    for _ in range(24):
        [used] = {job.spec.adapters for job in engine.step()}
        order.append(sets.index(used))
    turns = [(index, len(list(passes))) for index, passes in itertools.groupby(order)]
    assert turns == [(0, 4), (1, 4), (2, 4)] * 2


def test_a_prompt_is_neither_copied_nor_reused_under_other_adapters(tiny, sets):
    specs = [make_spec(tiny, grid=(2, 2), logprobs=True, adapters=one) for one in sets]
    alone = [finish(make_engine(tiny), spec)[0].logprobs() for spec in specs]
    assert len(set(map(tuple, alone))) == len(sets)
    engine = make_engine(tiny)
    assert [finish(engine, spec)[0].logprobs() for spec in specs] == alone
    assert [job.logprobs() for job in finish(engine, *specs)] == alone


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_any_mix_of_groups_in_a_small_cache_ends_with_the_tokens_of_each_alone(
    tiny, sets, seed, monkeypatch
):
    chance = random.Random(seed)
    monkeypatch.setattr(scheduler, "ADAPTER_TURN", chance.randint(2, 5))
    story = Rules(Grid(2, 2), False, max_images=3, max_text_tokens=2)
    kinds = [
        make_spec(tiny, grid=(3, 3), window=1),
        make_spec(tiny, "word " * 9, grid=(1, 2)),
        make_spec(tiny, rules=story, window=1),
    ]
    largest = max(sum(spec.lengths.slots(60)) for spec in kinds)
    engine, jobs = make_engine(tiny, max_slots=largest + chance.randrange(1, largest)), []
    engine.scheduler.max_jobs = chance.randint(2, 4)
    for number in range(12):
        spec = replace(chance.choice(kinds), seed=number, adapters=chance.choice(sets))
        jobs.append(engine.submit(spec, chance.choice("aabc")))
        if chance.random() < 0.2:
            engine.cancel(jobs.pop(chance.randrange(len(jobs))))
        if chance.random() < 0.2:
            jobs.append(engine.run_alone(replace(kinds[1], adapters=chance.choice(sets))))
        if chance.random() < 0.1:
            engine.release_memory()
        for _ in range(chance.randrange(4)):
            engine.step()
    finish(engine)
    for job in jobs:
        engine.scheduler.forget_finished_jobs()
        assert job.answer.tokens == tokens_of(engine, job.spec)
