"""Decoding with a lag, against one masked pass of transformers' Qwen3."""

from dataclasses import replace
from itertools import product
from random import Random

import pytest
import torch

from emu_gen.engine.fast_paths import CPU_KERNELS
from emu_gen.engine.methods.wavefront import waves, widest_wave
from emu_gen.sizes import Grid
from emu_gen.stream.rules import Rules
from emu_gen.stream.wavefront import feeding_passes
from tests.engines import checkpoint_of, finish, make_engine, make_spec, qwen3, tokens_of

GRID = Grid(10, 9)  # Its tokens are too many to be fed again within one sampling pass.
STORY = Rules(GRID, needs_image=False, max_images=2, max_text_tokens=2)


@pytest.fixture(scope="module")
def engine(tiny):
    return make_engine(tiny)


def masked(free):
    codes = tuple(None if place in free else 5 * place for place in range(GRID.codes))
    return Rules(GRID, max_text_tokens=0, fixed_codes=codes)


def test_the_schedule():
    assert feeding_passes(Grid(3, 3), 2) == [0, 1, 2, 3, 2, 3, 4, 5, 4, 5, 6, 7]
    assert [feeding_passes(Grid(64, 64), lag)[-1] for lag in (1, 4, 8, 99)] == [127, 316, 568, 4096]
    for rows, columns, lag in product(range(1, 8), repeat=3):
        grid = Grid(rows, columns)
        assert 0 <= widest_wave(grid, lag) - max(map(len, waves(grid, lag))) <= 1


def oracle(tiny, spec, tokens, grid):
    """The log-probability of each code of the answer's last picture, by its position."""
    v, prompt = checkpoint_of(tiny).vocabulary, list(spec.prompt.conditional)
    ids, passes = torch.tensor(prompt + tokens[:-1]), feeding_passes(grid, spec.lag)
    passes = torch.tensor([0] * (len(ids) - len(passes)) + passes)
    hidden = ~(passes <= passes[:, None]).tril()
    mask = torch.zeros(hidden.shape).masked_fill(hidden, -torch.inf)
    logits = qwen3(tiny)(ids[None], attention_mask=mask[None, None]).logits[0]
    scores = logits[len(prompt) - 1 :, v.first_code :].log_softmax(1)
    last = range(len(tokens) - grid.rows * (grid.columns + 1), len(tokens))
    return {
        n: float(scores[n, tokens[n] - v.first_code]) for n in last if tokens[n] >= v.first_code
    }


RULES = {
    "a picture": Rules(GRID, max_text_tokens=2),
    "one row": Rules(Grid(1, 4), max_text_tokens=0),
    "one column": Rules(Grid(4, 1), max_text_tokens=0),
    "a story, whose first picture is seen in raster order": STORY,
    "a story with no text": replace(STORY, max_text_tokens=0),
    "a scattered mask": masked(Random(0).sample(range(GRID.codes), 20)),
    "a mask with a long forced run": masked({1, 87, 88}),
}


@pytest.mark.parametrize("rules", RULES.values(), ids=RULES)
@pytest.mark.parametrize("lag", [1, 4])
def test_scores_are_those_of_one_masked_pass(tiny, engine, rules, lag):
    spec = make_spec(tiny, rules=rules, lag=lag, logprobs=True)
    [job] = finish(engine, spec)
    assert job.answer.images == rules.max_images
    expected = oracle(tiny, spec, job.answer.tokens, rules.grid)
    fixed = rules.fixed_codes or [None] * rules.grid.codes
    for (position, value), code in zip(expected.items(), fixed, strict=True):
        assert job.logprobs()[position] == pytest.approx(value if code is None else 0, abs=1e-4)
    assert job.usage.passes <= rules.max_images * (2 + fixed.count(None))


@pytest.mark.parametrize("lag", [GRID.columns, 200])
def test_a_lag_of_the_width_is_raster_order(tiny, engine, lag):
    spec = make_spec(tiny, rules=STORY, window=4)
    assert tokens_of(engine, replace(spec, lag=lag)) == tokens_of(engine, spec)


def mixed(tiny):
    return [
        make_spec(tiny, rules=STORY, lag=2),
        make_spec(tiny, grid=GRID, lag=1, seed=2),
        make_spec(tiny, grid=(3, 4), window=4),
        make_spec(tiny, "a hare", rules=masked(range(40, 50)), lag=3, guidance=1.0),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("paths", [(), (CPU_KERNELS,)], ids=["float32", "the CPU's kernels"])
def test_the_same_ids_alone_in_a_batch_and_after_pauses(tiny, paths):
    engine = make_engine(tiny, paths, **({"quantize": "int8", "kv_cache": "int8"} if paths else {}))
    alone = [tokens_of(engine, spec) for spec in mixed(tiny)]
    before, jobs = engine.usage.passes, finish(engine, *mixed(tiny))
    assert [job.answer.tokens for job in jobs] == alone
    assert engine.usage.passes - before < jobs[0].usage.passes + 5

    engine.scheduler.prefill_chunk = 37  # which ends chunks in the middle of waves
    jobs, random = [engine.submit(spec) for spec in mixed(tiny)], Random(0)
    for _ in range(12):
        until = engine.usage.passes + random.randint(1, 5)
        while engine.usage.passes < until:
            engine.step()
        engine.scheduler.preempt(random.choice(engine.scheduler.running))
    finish(engine)
    assert [job.answer.tokens for job in jobs] == alone


def test_a_wavefront_keeps_its_order_when_its_cache_moves(tiny):
    engine, spec = make_engine(tiny), make_spec(tiny, grid=GRID, lag=2)
    expected, job = tokens_of(engine, spec), engine.submit(spec)
    while job.usage.passes < 15:
        engine.step()
    engine.runner.resize(5000)
    for branch in job.branches:
        engine.runner.copy(branch.slots.start, branch.slots.start + 2000, branch.cached)
        branch.slots = range(branch.slots.start + 2000, branch.slots.stop + 2000)
    finish(engine)
    assert job.answer.tokens == expected
