"""Steps of `train` and `distill` at 1024×1024, on the cards that docs/performance.md names."""

import json
import os
import subprocess
import sys

import pytest

from tests.cuda.cards import MANIFESTS, Case
from tests.cuda.conftest import ROOT, card_for
from tests.cuda.sparse import write_sparse_checkpoint

CASES = [
    (Case("u0-4b", 24, quick=True), "t2i"),
    (Case("u0-4b", 24), "x2i"),
    (Case("emu3.5", 48, "--quantize int4"), "t2i"),
    (Case("u0-4b", 24, quick=True), "distill"),
    (Case("emu3.5", 48, "--quantize int4"), "distill"),
    (Case("u0-4b", 24), "sheet"),
    (Case("emu3.5", 48, "--quantize int4"), "sheet"),
    (Case("u0-4b", 48), "sheet"),  # where the engine stays loaded
]


@pytest.mark.parametrize(
    ("setup", "task"),
    [one for one in CASES if one[0].quick or os.environ.get("FULL") == "1"],
    ids=str,
)
def test_lora_steps_fit_the_card_and_the_estimate(setup, task, tmp_path, capsys):
    model = write_sparse_checkpoint(MANIFESTS[setup.model], tmp_path / "model")
    command = [sys.executable, "-m", "tests.cuda.training", str(setup.gigabytes), task, tmp_path]
    command += ["--model", model, *setup.options.split()]
    # Codes that the null GPU has encoded must stay out of the user's cache.
    variables = os.environ | card_for(setup) | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    report = json.loads((tmp_path / "report.json").read_text())
    with capsys.disabled():
        print(f"\ntrain {setup} {task}: {report['peak']:.1f} GiB ({report['estimate']:.1f})")
    assert report["exit_code"] == 0, done.stderr[-4000:]
    assert (tmp_path / "adapter" / "adapter_config.json").is_file()
    if task == "sheet":
        assert len(list((tmp_path / "adapter-samples" / "steps").iterdir())) == 3, done.stderr
        return
    assert report["estimate"] == pytest.approx(report["peak"], rel=0.15)
