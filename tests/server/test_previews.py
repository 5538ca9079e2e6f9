import pytest

from emu_gen.pipeline import Diagonals, Rows
from emu_gen.pipeline.previews import PreviewBudget, is_worth_showing
from emu_gen.server.submission import Subscription
from emu_gen.sizes import Grid


@pytest.mark.parametrize("decode", [0.1, 1.0, 5.0, 60.0])
@pytest.mark.parametrize("overhead", [0.0, 0.2])
def test_previews_stay_within_a_tenth(decode, overhead):
    """A picture of 64 rows that takes 30 s to sample, and `decode` seconds to decode."""
    budget, costs = PreviewBudget(), []
    budget.measured(4096, decode)
    for rows in range(1, 64):
        budget.earn(30 / 64)
        if budget.affords(Rows(0, 0, Grid(64, 64), rows)):
            costs.append(overhead + decode * rows / 64)
            budget.spend(costs[-1])
    assert sum(costs) <= 3
    if decode == 0.1:
        assert len(costs) >= (7 if overhead else 30)


def test_a_diagonal_preview_waits_for_more_than_a_corner():
    steps = (Diagonals(0, 0, Grid(64, 64), 0, done) for done in range(127))
    assert next(filter(is_worth_showing, steps)).diagonals == 32


def test_partial_pictures_are_evenly_spaced():
    sent = []
    for rows in range(64):
        if Subscription(partials=3).partial_is_due(Rows(0, 0, Grid(64, 64), rows), len(sent)):
            sent.append(rows)
    assert sent == [16, 32, 48]
