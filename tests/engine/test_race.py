"""The race and what it stores, with candidates whose times are made up."""

import json
from dataclasses import replace

import pytest
import torch

from emu_gen.checkpoint.load import load_model
from emu_gen.engine import race, tuning
from emu_gen.engine.cost import PassCost
from emu_gen.engine.methods.window import WINDOWS, AutoWindow
from emu_gen.model.lowbit import products, trial
from tests.engines import CPU, checkpoint_of, make_runner

candidates = pytest.importorskip("emu_gen.model.kernels.candidates")
INT4 = replace(CPU, quantize="int4")


class Card:
    """A clock that only the candidates move, and a record of which of them ran."""

    def __init__(self):
        self.now, self.ran, self.wrong = 0.0, [], set()
        self.seconds = {
            "default": lambda rows: 1.0,
            "other": lambda rows: 2.0 if rows < 256 else 0.5,
        }

    def __call__(self):
        return self.now

    def run(self, name, x, weight, scale, dtype):
        self.now += self.seconds[name](len(x))
        self.ran.append(name)
        result = products.plain_product(x, products.triton_parts(weight, scale)).to(dtype)
        return result * 1.1 if name in self.wrong else result


@pytest.fixture
def card(monkeypatch, tmp_path):
    card = Card()
    monkeypatch.setattr(trial, "fast_product", lambda *_: products.TRITON)
    monkeypatch.setattr(trial, "_verdicts", {})
    monkeypatch.setattr(candidates, "run", card.run)
    monkeypatch.setattr(candidates, "default", lambda *_: "default")
    monkeypatch.setattr(candidates, "entrants", lambda *_: list(card.seconds))
    monkeypatch.setattr(candidates, "RACED_ROWS", (8, 32, 256))
    monkeypatch.setattr(race, "REPEATS", 1)
    monkeypatch.setattr(race.race, "__defaults__", (1e9, card))
    monkeypatch.setattr(race.time_passes, "__defaults__", (card,))
    monkeypatch.setattr(tuning, "_machine", lambda _: {"card": "one card", "torch": "2.14"})
    monkeypatch.setattr(tuning, "use_disk_cache", lambda: tmp_path)
    return card


@pytest.fixture
def model(card, tiny):
    return load_model(checkpoint_of(tiny), INT4)


def first_contest(model):
    return next(race.race(model))


def used_for(model, card, rows):
    down = model.layers[-1].down
    down(torch.ones(rows, down.inputs))
    return card.ran[-1]


def test_each_number_of_rows_has_its_own_winner_and_the_usual_ones_come_first(model):
    results = list(race.race(model))
    down = [one for one in results if one.matrix == model.layers[0].down.verdict.name]
    assert [(one.rows, one.winner) for one in down] == [(32, None), (8, None), (256, "other")]
    assert down[0].seconds == {"default": 1.0, "other": 2.0}
    head = [one for one in results if "head" in one.matrix]
    assert {one.rows for one in head} == {8, 32} and results[-len(head) :] == head


@pytest.mark.parametrize(("seconds", "winner"), [(0.98, None), (0.96, "other")])
def test_the_default_stays_unless_it_is_clearly_beaten(model, card, seconds, winner):
    card.seconds["other"] = lambda rows: seconds
    assert first_contest(model).winner == winner


def test_a_wrong_or_crashing_candidate_cannot_win(model, card):
    card.seconds |= {"wrong": lambda rows: 0.1, "crashing": lambda rows: 1 / 0}
    card.seconds |= {"fast": lambda rows: 0.7, "fastest": lambda rows: 0.6}
    card.wrong = {"wrong"}
    result = first_contest(model)
    assert (result.winner, list(result.refused)) == ("fastest", ["wrong", "crashing"])


def test_no_contest_starts_after_the_budget(model, card):
    began = card.now
    ends = [card.now - began for _ in race.race(model, budget=100)]
    assert ends[-2] <= 100 < ends[-1]


def test_later_runs_take_the_stored_winners_though_others_would_win_now(
    model, card, tiny, monkeypatch
):
    tuning.tune_products(model, INT4)
    choices = ["default", "default", "other", "other"]
    assert [used_for(model, card, rows) for rows in (2, 32, 33, 300)] == choices

    card.seconds["other"] = lambda rows: 0.1 if rows < 256 else 9.0
    again = load_model(checkpoint_of(tiny), INT4)
    assert used_for(again, card, 300) == "default"  # a model that was not asked to tune
    tuning.tune_products(again, INT4)
    assert [used_for(again, card, rows) for rows in (2, 32, 33, 300)] == choices

    monkeypatch.setattr(tuning, "_machine", lambda _: {"card": "one card", "torch": "2.15"})
    tuning.tune_products(again, INT4)
    assert [used_for(again, card, rows) for rows in (2, 300)] == ["other", "default"]


def test_a_winner_that_has_gone_wrong_is_not_used(model, card, caplog):
    card.wrong = {"other"}
    race.use(model, {model.layers[0].down.verdict.name: {256: "other"}})
    assert used_for(model, card, 256) == "default"
    assert "Not using 'other'" in caplog.text


def test_winners_are_compiled_once_for_all_layers(model, card):
    race.use(model, {model.layers[0].down.verdict.name: {256: "other"}})
    traced = []
    run = torch.compile(
        lambda down, x: down(x),
        backend=lambda graph, _: traced.append(graph) or graph,
        fullgraph=True,
    )
    for layer, rows, name in zip(model.layers, (9, 200), ("default", "other"), strict=False):
        x = torch.ones(rows, layer.down.inputs)
        torch._dynamo.mark_dynamic(x, 0)
        run(layer.down, x)
        assert card.ran[-1] == name
    assert len(traced) == 1


@pytest.fixture
def runner(card, tiny):
    """Its passes take a second up to 8 positions, and then a second for each."""
    runner = make_runner(tiny)
    run = runner.run

    def timed(works):
        positions = len(works[0].feeds[0].tokens)
        card.now += 1 if positions <= 8 else positions
        return run(works)

    runner.run = timed
    return runner


def test_the_window_follows_the_measured_passes_and_they_are_measured_once(runner, card):
    cost = tuning.measured_cost(runner)
    assert [cost(window) for window in WINDOWS] == [1, 1, 1, 1, 16, 32, 64]
    assert (AutoWindow(cost, 4096).choose(1), AutoWindow(cost, 4096).choose(4)) == (8, 2)
    before = card.now
    assert tuning.measured_cost(runner) == cost and card.now == before


def test_the_assumed_cost_carries_on_where_nothing_was_measured():
    cost = PassCost(read=0, multiply=1, read_cache=0.5, measured=((1, 10.0), (3, 20.0)))
    assert [cost(2), cost(2, jobs=3), cost(1, context=4)] == [15, 40, 12]


STORED = {
    "version": 1,
    "key": {},
    "passes": {"1": 2, "2": 1.9, "4": 3, "8": 4, "16": 5, "32": 6, "64": 7},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "is_read"),
    [
        (json.dumps(STORED), True),
        (json.dumps(STORED | {"version": 2}), False),
        (json.dumps(STORED | {"passes": STORED["passes"] | {"1": 0}}), False),
        (json.dumps(STORED)[:40], False),
        ("[]", False),
    ],
    ids=["version 1", "a later version", "no time", "cut off", "another file"],
)
def test_a_stored_file_is_read_or_else_made_again_with_a_note(
    runner, tmp_path, caplog, text, is_read
):
    tuning.measured_cost(runner)
    [path] = tmp_path.glob("tuning/*.json")
    path.write_text(text)
    cost = tuning.measured_cost(runner)
    assert [cost(1), cost(64)] == ([1.9, 7] if is_read else [1, 64])
    assert (f"{path} cannot be used" in caplog.text) != is_read
