import random
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from emu_gen.engine.cost import PassCost, pass_cost
from emu_gen.engine.methods.window import AutoWindow, Guesses
from emu_gen.model.config import EMU35
from emu_gen.model.placement import Placement
from emu_gen.sizes import Grid


def test_settles_up_to_and_including_the_first_miss():
    guesses = Guesses(Grid(1, 6), reference=[1, 2, 3, 4, 5, 6])
    assert [guesses.guess(place) for place in range(4)] == [1, 2, 3, 4]
    assert guesses.settle([1, 2, 9, 4, 8]) == [1, 2, 9]
    assert [guesses.guess(place) for place in (3, 4, 5)] == [4, 8, 6]


@pytest.mark.parametrize(
    ("codes", "expected"),
    [([1, 2, 3, 1, 2, 3, 1], 2), ([1, 1, 1, 2, 2, 2, 3], 3), ([10, 11, 12, 13, 14, 15, 16], 17)],
    ids=["above", "left", "reference"],
)
def test_fills_in_the_way_that_has_been_right(codes, expected):
    guesses = Guesses(Grid(3, 3), reference=range(10, 19))
    for code in codes:
        guesses.settle([code])
    assert guesses.guess(7) == expected


def simulate(cost, holds, codes, jobs=1):
    """The modelled time against serial decoding, where each guess holds with that chance."""
    auto, chance, done, time = AutoWindow(cost, codes), random.Random(0), 0, 0.0
    while done < codes:
        window, settled = auto.choose(jobs), 1
        while settled < window and chance.random() < holds:
            settled += 1
        auto.record(settled, window, jobs)
        done, time = done + settled, time + cost(window, jobs)
    return time / (codes * cost(1, jobs))


@pytest.mark.parametrize("arithmetic", [0.002, 0.01, 0.05, 0.2, 1.0])
@pytest.mark.parametrize("codes", [64, 4096])
@pytest.mark.parametrize("jobs", [1, 8])
def test_loses_little_where_no_guess_holds(arithmetic, codes, jobs):
    assert simulate(PassCost(read=1, multiply=arithmetic), 0.0, codes, jobs) <= 1.0201


def h100(**changes):
    placement = replace(Placement(torch.device("cuda", 0), torch.bfloat16), **changes)
    with patch("torch.cuda.get_device_capability", return_value=(9, 0)):
        return pass_cost(EMU35, placement)


def test_gains_where_guesses_hold():
    assert simulate(h100(), 0.7, 4096) < 0.4


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_an_h100_takes_a_wide_window_and_shares_it_in_a_batch(quantize):
    auto = AutoWindow(h100(quantize=quantize), 4096)
    assert auto.choose(jobs=1) >= 32
    assert 1 < auto.choose(jobs=8) < auto.choose(jobs=1)
