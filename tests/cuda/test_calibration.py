"""`convert --calibrate` at 1024×1024, on the smallest card that runs its result."""

import json
import os
import subprocess
import sys

import pytest

from tests.cuda.cards import MANIFESTS, Case
from tests.cuda.conftest import ROOT, card_for
from tests.cuda.sparse import write_sparse_checkpoint

CASES = [Case("u0-4b", 8, quick=True), Case("emu3.5", 24, quick=True), Case("u0-flash", 24)]


@pytest.mark.parametrize(
    "setup", [one for one in CASES if one.quick or os.environ.get("FULL") == "1"], ids=str
)
def test_calibrating_fits_the_card_and_keeps_no_layer_there(setup, tmp_path, capsys):
    model = write_sparse_checkpoint(MANIFESTS[setup.model], tmp_path / f"{setup.model}-image")
    path = tmp_path / "report.json"
    command = [sys.executable, "-m", "tests.cuda.calibration", str(setup.gigabytes), model, path]
    variables = os.environ | card_for(setup)
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    report = json.loads(path.read_text())
    with capsys.disabled():
        print(f"\ncalibrate {setup}: {report['sampling']:.1f} GiB, then {report['layers']:.1f}")
    # All that stays is the matrix that the caller holds.
    first, second = report["held"]
    assert first < 0.5 and second == pytest.approx(first, abs=0.05)
