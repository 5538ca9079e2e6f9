"""Groups of jobs take turns, and no job's tokens depend on it."""

import random
from dataclasses import replace

import pytest

from emu_gen.sizes import Grid
from emu_gen.stream.rules import Rules
from tests.engines import finish, make_engine, make_spec, tokens_of


def engine_for(tiny, jobs):
    engine = make_engine(tiny)
    engine.scheduler.max_jobs = jobs
    return engine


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


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_any_mix_of_groups_in_a_small_cache_ends_with_the_tokens_of_each_alone(tiny, seed):
    chance = random.Random(seed)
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
        spec = replace(chance.choice(kinds), seed=number)
        jobs.append(engine.submit(spec, chance.choice("aabc")))
        if chance.random() < 0.2:
            engine.cancel(jobs.pop(chance.randrange(len(jobs))))
        for _ in range(chance.randrange(4)):
            engine.step()
    finish(engine)
    assert all(job.answer.tokens == tokens_of(engine, job.spec) for job in jobs)
