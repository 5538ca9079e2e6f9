"""Runs each case once, in a process of its own, and prints the figures for docs/performance.md."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.cuda import null_gpu
from tests.cuda.cards import CARDS, CONTEXT_MIB, MANIFESTS
from tests.cuda.sparse import write_sparse_checkpoint

HAS_CARD = torch.cuda.is_available()
ROOT = Path(__file__).parents[2]
_reports = {}


def card_for(case):
    """The variables of a null card, or none where a real card can imitate this one."""
    card = CARDS[case.gigabytes]
    if HAS_CARD:
        real = torch.cuda.get_device_properties(0)
        has_fp8 = (real.major, real.minor) >= (8, 9)
        is_large_enough = real.total_memory >= (card.mib - CONTEXT_MIB // 2) * 2**20
        takes_same_paths = (real.major >= 8) == case.has_graphs
        if is_large_enough and takes_same_paths and (has_fp8 or "fp8" not in case.options):
            return {}
    return null_gpu.environment(*card)


def _run(case, scratch):
    folder = write_sparse_checkpoint(MANIFESTS[case.model], scratch / f"{case.model}-image")
    card, report = card_for(case), scratch / "report.json"
    command = [sys.executable, "-m", "tests.cuda.scenario", str(case), folder, report]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | card, capture_output=True, text=True)
    (scratch / "log.txt").write_text(done.stderr)
    assert done.returncode == 0, done.stderr[-4000:]
    facts = {"log": done.stderr, "device": "null GPU" if card else "real card"}
    _reports[case] = json.loads(report.read_text()) | facts
    return _reports[case]


@pytest.fixture(scope="session")
def runs(request, tmp_path_factory):
    """Cases on the null GPU run side by side. A real card takes one at a time."""
    items = request.session.items
    cases = dict.fromkeys(i.callspec.params["case"] for i in items if "case" in i.fixturenames)
    with ThreadPoolExecutor(1 if HAS_CARD else min(3, len(os.sched_getaffinity(0)))) as pool:
        yield {case: pool.submit(_run, case, tmp_path_factory.mktemp("case")) for case in cases}


@pytest.fixture
def report(case, runs):
    return runs[case].result()


def pytest_terminal_summary(terminalreporter):
    write = terminalreporter.write_line
    write("\nGiB at the peak (and `check`'s estimate), with the CUDA context:")
    for case, report in _reports.items():
        facts = _facts(report) if case.fits else ["refused"]
        write(f"  {case}: {report['device']}, {', '.join(facts)}, {report['seconds']:.0f} s of CPU")


def _facts(report):
    for name, check in report["check"].items():
        if stage := report["stages"].get(name):
            yield f"{name} {stage['peak']:.1f} ({check['memory']['total'] / 2**30:.1f})"
    yield f"stranded {report['stranded']:.2f}, closed {report['after_close']:.3f}"
    if report["offload"]:
        yield "offload"
    if "layer" in report:
        yield f"{len(report['layer'])} launches a layer"
