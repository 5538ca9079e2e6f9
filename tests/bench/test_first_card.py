"""The rehearsal on a CPU. tests/cuda has the one on the null GPU."""

import importlib.util
import re
import sys

import psutil
import pytest

from emu_gen.bench.report import Figure
from tests.bench.first_card import ROOT, SCRIPT, bare_python, lines_of, values_of

pytestmark = pytest.mark.slow
NO_CARD = {"CUDA_VISIBLE_DEVICES": ""}


def rehearse(folder, *options):
    return bare_python(SCRIPT, folder, *options, cwd=folder.parent, **NO_CARD)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # The script sets both, and this puts them back.
    monkeypatch.setattr(sys, "path", list(sys.path))
    spec = importlib.util.spec_from_file_location("first_card", SCRIPT)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_the_packages_are_hidden(tmp_path):
    for package in ("chardet", "fastapi", "httpx2"):
        done = bare_python("-c", f"import {package}", cwd=tmp_path)
        assert f"No module named '{package}'" in done.stderr


def test_every_gpu_test_is_collected_without_our_extras(script):
    done = bare_python("-m", "pytest", "-m", "gpu", "-v", "-pno:cacheprovider", cwd=ROOT, **NO_CARD)
    assert done.returncode == 0, done.stdout[-3000:]
    reached = {ROOT / file for file in re.findall(r"^(\S+)::.* SKIPPED", done.stdout, re.MULTILINE)}
    assert reached == set(script.test_files().values()) != set()


def test_a_rehearsal_reports_every_part_and_a_second_run_goes_on(tmp_path):
    folder = tmp_path / "a new folder"
    first = ["tests.engine.sampling", "demo.demo.plain", "demo.demo-flash.int4"]
    done = rehearse(folder, "--only", ",".join(reversed(first)))
    assert done.returncode == 0, done.stdout + (folder / "log.txt").read_text()
    assert "rehearsal" in done.stdout and "the score of demo-flash, draw" in done.stdout

    later = ["passes.4b.int8", "diagonal.full-flash.plain", "vq", "race.int4"]
    done = rehearse(folder, "--only", ",".join(first + later))
    assert done.returncode == 0, done.stdout + (folder / "log.txt").read_text()
    finished = [line["id"] for line in lines_of(folder) if line["id"].endswith("/finished")]
    assert finished == [f"{step}/finished" for step in first + later]
    found = values_of(folder)
    assert any(id_.startswith("tests.engine.sampling/test_a_gpu_samples") for id_ in found)
    assert found["demo.demo.plain/score.draw"] >= 50
    assert found["demo.demo-flash.int4/fast_paths.forced"] == 0
    for id_ in ("passes.4b.int8/pass.32", "diagonal.full-flash.plain/picture", "vq/vq.decode"):
        assert found[id_] > 0


def test_a_step_is_killed_at_the_deadline_and_its_figures_stay(script, tmp_path, monkeypatch):
    report, hanging = script.Report(tmp_path), tmp_path / "hanging.py"
    report.add("vq", Figure("early", "an early figure", 1.5))
    hanging.write_text("import time; time.sleep(600)")
    monkeypatch.setattr(script, "__file__", str(hanging))
    before, deadline = psutil.Process().children(), script.time.monotonic() + 1
    for name in ("vq", "race"):
        script.supervise(name, report, deadline, longest=600)
    assert psutil.Process().children() == before
    assert values_of(tmp_path) == {"vq/early": 1.5, "vq/finished": 0}
    assert report.unfinished(["vq", "race"]) == ["vq", "race"]


def test_a_second_run_repeats_only_files_with_tests_that_failed(script, tmp_path, monkeypatch):
    report, started = script.Report(tmp_path), []
    for step, value in (("tests.model.linear", 0), ("tests.model.formats", 1)):
        report.add(step, Figure("test_one", "", value, kind="measured" if value else "failed"))
        report.add(step, Figure("finished", "", 1))
    only = "tests.model.linear,tests.model.formats"
    monkeypatch.setattr(sys, "argv", ["first_card.py", str(tmp_path), "--only", only])
    monkeypatch.setattr(script, "supervise", lambda name, **_: started.append(name))
    assert script.main() == 1
    assert started == ["tests.model.linear"]


def test_the_demo_is_scored_on_a_path_that_failed_its_trial(script, monkeypatch):
    monkeypatch.setattr(script.product_trial, "_verdicts", {})
    monkeypatch.setattr(script.product_trial, "TOLERANCE", 0)
    model = script.BenchModel(
        script.ModelOptions(model="demo", device="cpu", quantize="int8"), None
    )
    found = {figure.id: figure.value for figure in script.demo_score(model, pictures=1)}
    assert found["fast_paths.forced"] > 0 == found["fast_paths.refused"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--only", "pass"], "no step is named 'pass'"),
        (["--pictures", "0"], "1 or more"),
        ([], "from another device (an abacus)"),
    ],
)
def test_bad_input_is_refused(script, tmp_path, monkeypatch, capsys, options, cause):
    script.Report(tmp_path).add("machine", Figure("device", "device", None, detail="an abacus"))
    monkeypatch.setattr(sys, "argv", ["first_card.py", str(tmp_path), *options])
    with pytest.raises(SystemExit):
        script.main()
    assert cause in capsys.readouterr().err
    assert len(lines_of(tmp_path)) == 1
