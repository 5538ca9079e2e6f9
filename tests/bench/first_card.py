"""Runs scripts/first_card.py as on a machine that has torch, but few of our other packages."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "scripts" / "first_card.py"


def bare_python(*arguments, cwd, first_on_path=(), **variables):
    path = os.pathsep.join(map(str, [*first_on_path, ROOT / "tests" / "bare"]))
    env = os.environ | variables | {"PYTHONPATH": path}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


def lines_of(folder):
    return [json.loads(line) for line in (folder / "report.jsonl").read_text("utf-8").splitlines()]


def values_of(folder):
    return {line["id"]: line["value"] for line in lines_of(folder)}
