"""The product at full size on each card of docs/performance.md. `make test-cuda` runs these."""

import os

import pytest

from emu_gen.engine.cost import LAUNCHES
from emu_gen.engine.fast_paths import COMPILED, GRAPHS, KERNEL, SAMPLING
from tests.cuda.cards import CASES
from tests.cuda.server_load import SIZES

CHOSEN = [case for case in CASES if case.quick or os.environ.get("FULL") == "1"]


def for_cases(condition=lambda case: case.fits):
    return pytest.mark.parametrize("case", list(filter(condition, CHOSEN)), ids=str)


def by_stage(report, fact):
    return {name: stage[fact] for name, stage in report["stages"].items()}


@for_cases()
def test_every_picture_is_made_although_another_program_takes_memory(case, report):
    counts = {"picture": 1, "longer prompts": 2, "eight": 8}
    counts |= {"edit": 1, "edit among others": 3} if case.edits else {}
    counts = {"picture": 1, "edit": 1} if case.brief else counts
    expected = {name: ["1024x1024"] * count for name, count in counts.items()}
    assert by_stage(report, "outcomes") == expected, report["log"]


@for_cases(lambda case: case.chosen)
def test_use_chooses_this_beside_a_desktop(case, report):
    assert report["chosen"] == [f"{case.model} {case.options}".strip()] * 2


@for_cases()
def test_every_fast_path_is_in_use(case, report):
    expected = [SAMPLING, COMPILED] + [KERNEL, GRAPHS] * case.has_graphs
    assert report["fast_paths"] == dict.fromkeys(expected, True), report["log"]
    for sign in ("dequantised on every pass", "running eagerly", "failed its check", "Not using"):
        assert sign not in report["log"]


@for_cases(lambda case: case.commands)
def test_generate_and_edit_save_their_pictures(case, report):
    expected = {"generate": [0, [1024, 1024]], "edit": [0, [1024, 1024]]}
    assert report["commands"] == expected, report["log"]


# A race launches candidates that it then rejects.
@for_cases(lambda case: case.fits and "autotune" not in case.options)
def test_no_kernel_in_use_spills_registers(case, report):
    if "spilling" not in report:
        pytest.skip("only the null GPU sees every kernel that is launched")
    assert report["spilling"] == []


@for_cases()
def test_loading_strands_little_memory(case, report):
    assert report["stranded"] <= 0.3


@for_cases()
def test_nothing_is_compiled_after_warm_up(case, report):
    assert by_stage(report, "compiled") == dict.fromkeys(report["stages"], 0), report["log"]


@for_cases()
def test_a_sampling_pass_waits_for_the_card_once(case, report):
    assert by_stage(report, "syncs_a_pass") == {name: [1] for name in report["stages"]}


@for_cases(lambda case: case.fits and case.has_graphs)
def test_a_picture_runs_from_graphs_that_outlive_longer_prompts(case, report):
    for name in ["picture"] if case.brief else ["picture", "longer prompts"]:
        stage = report["stages"][name]
        assert stage["destroyed"] == 0, name
        assert stage["replayed"] >= 0.95 * stage["passes"], name


@for_cases(lambda case: case.model == "u0-flash")
def test_a_picture_takes_one_pass_a_diagonal_and_warm_up_captured_them_all(case, report):
    stage = report["stages"]["picture"]
    assert (stage["passes"], stage["captured"]) == (64 + 64 - 1, 0)


@for_cases(lambda case: case.lag)
def test_a_picture_takes_one_pass_a_wave_and_warm_up_captured_them_all(case, report):
    stage = report["stages"]["picture"]
    assert stage["passes"] - (63 * case.lag + 64) in range(34)  # the rest are text
    assert stage["captured"] == 0


@for_cases(lambda case: case.switches)
def test_after_the_first_a_switch_compiles_nothing_and_destroys_no_graph(case, report):
    seen = report["switches"]
    assert (seen["compiled"], seen["destroyed"]) == (0, 0), report["log"]
    assert seen["replayed"] >= 0.9 * seen["passes"]


@for_cases()
def test_check_estimates_the_peak(case, report):
    for name in ["picture", "edit"] if case.edits else ["picture"]:
        check, peak = report["check"][name], report["stages"][name]["peak"]
        assert check["ok"]
        total, available = (check["memory"][key] / 2**30 for key in ("total", "available"))
        if name == "edit" and case.edit_fills:  # The estimate is then the least that it needs.
            assert total < peak == pytest.approx(available, rel=0.1)
        else:
            assert total == pytest.approx(peak, rel=0.1), name


@for_cases()
def test_closing_frees_the_card_and_a_server_then_answers_everyone(case, report):
    assert report["after_close"] < 0.1
    if not case.brief:
        assert report["server"] == {"exit_code": 0, "replies": [[size, size] for size in SIZES]}


@for_cases(lambda case: case.fits and case.has_graphs)
def test_a_layer_takes_no_more_launches_than_the_projections_assume(case, report):
    if "layer" not in report:
        pytest.skip("only the null GPU lists the kernels of a graph")
    assert LAUNCHES["fp8"] <= 19
    scheme = report["check"]["picture"]["placement"]["quantize"]
    assert len(report["layer"]) <= LAUNCHES[scheme], report["layer"]


@for_cases(lambda case: not case.fits)
def test_a_card_that_is_too_small_is_refused_before_loading(case, report):
    assert not report["check"]["picture"]["ok"]
    assert report["exit_code"] == 2 and "GiB free" in report["log"]
    assert report["peak"] < 1
