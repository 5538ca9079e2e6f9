"""Graphs must outlive what happens beside them. Only torch 2.13 and later free their workspace."""

import os
import subprocess
import sys

import pytest

from tests.cuda.cards import Case
from tests.cuda.conftest import ROOT, card_for
from tests.cuda.graphs import STEPS


@pytest.mark.parametrize("step", STEPS)
def test_live_graphs_can_be_replayed_after(step):
    variables = os.environ | card_for(Case("u0-4b", 80))
    command = [sys.executable, "-m", "tests.cuda.graphs", step]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
