"""Codes that a request forces, as a mask does, under both decoding methods."""

from dataclasses import replace
from random import Random

import pytest

from emu_gen.sizes import Grid
from emu_gen.stream.parser import parse
from emu_gen.stream.rules import Rules
from tests.engines import checkpoint_of, finish, make_engine, make_spec

GRID = Grid(12, 11)
FREE = {
    "scattered": set(Random(0).sample(range(GRID.codes), 30)),
    "last corner": {119, 120, 130, 131},
    "first code": {0},
    "far apart": {1, 130},
    "none": set(),
}


@pytest.fixture(scope="module", params=["tiny", "tiny_flash"])
def folder(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def draw(folder):
    engine = make_engine(folder)

    def run(fixed=(), **changes):
        rules = Rules(GRID, max_text_tokens=0, fixed_codes=tuple(fixed))
        [job] = finish(engine, replace(make_spec(folder, rules=rules), **changes))
        return parse(job.answer.tokens, checkpoint_of(folder).vocabulary)[0].codes, job.usage.passes

    return run


@pytest.fixture(scope="module")
def unforced(draw):
    return draw(window=16)[0]


@pytest.mark.parametrize("free", FREE.values(), ids=FREE)
def test_forcing_a_pictures_own_codes_gives_that_picture(draw, unforced, free):
    codes, passes = draw(None if place in free else code for place, code in enumerate(unforced))
    assert codes == unforced
    assert passes <= len(free)


@pytest.mark.parametrize("free", FREE.values(), ids=FREE)
def test_other_forced_codes_are_kept_at_any_window(draw, free):
    fixed = [None if place in free else 7 * place % 512 for place in range(GRID.codes)]
    serial = draw(fixed)[0]
    assert all(wanted in (None, code) for wanted, code in zip(fixed, serial, strict=True))
    assert [draw(fixed, window=window)[0] for window in (5, 64)] == [serial, serial]
