"""The product at full size on each card of docs/memory.md. `make test-cuda` runs these."""

import os

import pytest

from tests.cuda.cards import CASES
from tests.cuda.server_load import SIZES

CHOSEN = [case for case in CASES if case.quick or os.environ.get("FULL") == "1"]


def for_cases(condition=lambda case: case.fits):
    return pytest.mark.parametrize("case", list(filter(condition, CHOSEN)), ids=str)


@for_cases()
def test_every_picture_is_made_although_another_program_takes_memory(case, report):
    edits = {"edit": 1, "edit among others": 3} if case.edits else {}
    assert report["made"] == {"picture": 1, "eight": 8} | edits, report["log"]


@for_cases()
def test_every_fast_path_is_in_use(case, report):
    assert list(report["fast_paths"].values()) == [True] * 3, report["log"]
    for sign in ("dequantised on every pass", "running eagerly", "failed its check"):
        assert sign not in report["log"]


@for_cases()
def test_loading_strands_little_memory(case, report):
    assert report["stranded"] <= 0.3


@for_cases()
def test_after_warm_up_nothing_is_compiled_or_lost_and_a_pass_waits_once(case, report):
    assert report["warm"] == {"pictures": 3, "compiled": 0, "graphs_lost": 0, "syncs_a_pass": [1]}


@for_cases()
def test_check_estimates_the_peak(case, report):
    for task, peak in report["peaks"].items():
        check = report["check"][task]
        assert check["ok"]
        if check["placement"]["offload"] == report["offload"]:
            assert check["memory"]["total"] / 2**30 == pytest.approx(peak, rel=0.1), task


@for_cases()
def test_closing_frees_the_card_and_a_server_then_answers_everyone(case, report):
    assert report["after_close"] < 0.1
    assert report["server"] == {"exit_code": 0, "replies": [[size, size] for size in SIZES]}


@for_cases(lambda case: "fp8" in case.options)
def test_an_fp8_layer_takes_few_launches(case, report):
    if "layer" not in report:
        pytest.skip("only the null GPU lists the kernels of a graph")
    assert len(report["layer"]) <= 17, report["layer"]


@for_cases(lambda case: not case.fits)
def test_a_card_that_is_too_small_is_refused_before_loading(case, report):
    assert not report["check"]["picture"]["ok"]
    assert report["exit_code"] == 2 and "GiB free" in report["log"]
    assert report["peak"] < 1
