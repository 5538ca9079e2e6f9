"""Measures what is worth knowing from a first run on a GPU, most important first.

    python scripts/first_card.py DIR [--only PARTS] [--seconds N]

It runs from a checkout, with no installation and no network. Each figure is appended to
DIR/report.jsonl as soon as it is known, and all other output goes to DIR/log.txt. A second run
leaves out the steps that have finished and the tests that have passed. Without a GPU, it rehearses
on the demo.

Each step runs in a process of its own, because a CUDA error or a hang spoils the whole process.
"""

# ruff: noqa: E402
# (The checkout has to be on the path before the package is imported.)

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

BEGAN = time.monotonic()
ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
os.environ["HF_HUB_OFFLINE"] = "1"

import psutil
import torch

from emu_gen.bench import speed, suite
from emu_gen.bench.model import BenchModel, runnable_schemes
from emu_gen.bench.passes import PassTimer, picture_seconds
from emu_gen.bench.report import Figure, left_out
from emu_gen.bench.shapes import random_model
from emu_gen.demo.score import evaluate
from emu_gen.diagnostics.bug_report import environment
from emu_gen.engine import trials
from emu_gen.engine.race import race
from emu_gen.families.catalog import DEMO, DEMO_FLASH
from emu_gen.io.terminal import json_line, printable
from emu_gen.model.lowbit import trial as product_trial
from emu_gen.model.placement import choose_device
from emu_gen.options import ModelOptions
from emu_gen.pipeline import Pipeline
from emu_gen.sizes import Grid

FORMAT_VERSION = 1
PARTS = ("tests", "demo", "passes", "diagonal", "vq", "race")
UNTIMED = ("tests", "demo")  # Their time goes to compiling, so several run at once.
HAS_CARD = torch.cuda.is_available()
GRID, CONTEXT = (speed.PICTURE, 2000) if HAS_CARD else (Grid(8, 8), 100)


class Report:
    """A line's id is its step's name, a slash, and the figure's own id. The last line wins."""

    def __init__(self, folder: Path) -> None:
        self.path, self.log = folder / "report.jsonl", folder / "log.txt"

    def add(self, step: str, figure: Figure) -> None:
        row = figure.to_json() | {"id": f"{step}/{figure.id}", "format_version": FORMAT_VERSION}
        with self.path.open("ab", buffering=0) as file:  # One write, so that lines never mix.
            file.write(f"{json_line(row)}\n".encode())

    def read(self) -> dict[str, dict[str, Any]]:
        # What follows the last line break is empty, or a step is still writing it.
        lines = self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else []
        return {row["id"]: row for row in map(json.loads, lines)}

    def unfinished(self, names: Iterable[str]) -> list[str]:
        rows = self.read()
        return [name for name in names if not rows.get(f"{name}/finished", {}).get("value")]

    def failed_tests(self, name: str) -> list[str]:
        rows = (row for id_, row in self.read().items() if id_.startswith(f"{name}/"))
        return [row["id"] for row in rows if row["kind"] == "failed" and row["value"] == 0]


class Step(NamedTuple):
    model: BenchModel  # It decides the targets.
    figures: Callable[[BenchModel], Iterable[Figure]]


def gpu_tests(path: Path, earlier: Iterable[str], add: Callable[[Figure], None]) -> int:
    """Runs one file's GPU tests, but for those that have passed. Returns pytest's exit code."""
    import pytest

    def id_of(node: str) -> str:
        return node.partition("::")[2]

    class Recorder:
        def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
            items[:] = [item for item in items if id_of(item.nodeid) not in earlier]

        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            if report.when == "call" or not report.passed:
                value = None if report.skipped else int(report.passed)
                kind = "failed" if report.failed else "measured"
                label = f"whether {report.nodeid} passes"
                print(report.longreprtext)  # Pytest would wait for an end that may not come.
                errors = re.findall(r"^E +(.*)", report.longreprtext, re.MULTILINE)
                cause = errors[0][:300] if errors else report.longreprtext[-300:]
                add(Figure(id_of(report.nodeid), label, value, kind=kind, detail=cause))

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The tests need none of this machine's.
    arguments = [str(path), "-m", "gpu", "--tb=short", "-p", "no:cacheprovider"]
    code = pytest.main(arguments, [Recorder()])
    # A test that fails is a result, and the step has finished.
    ran = pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED
    return 0 if code in ran else int(code)


def demo_score(model: BenchModel, pictures: int) -> Iterator[Figure]:
    """Uses even a path whose results fail its trial, so that the score shows which was right."""
    overruled: list[str] = []

    def forced(trial: Callable[..., tuple[bool, str]], *arguments: Any) -> tuple[bool, str]:
        passed, detail = trial(*arguments)
        overruled.extend([detail] * (not passed))
        return True, detail

    with (
        patch.object(trials, "judge", partial(forced, trials.judge)),
        patch.object(product_trial, "try_product", partial(forced, product_trial.try_product)),
    ):
        pipeline = Pipeline.load(model.options)
    label = "fast paths in use although they failed their trials"
    yield Figure("fast_paths.forced", label, len(overruled), detail="; ".join(overruled))
    yield speed.refused_paths(pipeline.engine.runner)  # those that cannot run at all
    for task, share in evaluate(pipeline, pictures).items():
        label = f"the score of {model.options.model}, {task}, {model.label}"
        yield Figure(f"score.{task}", label, 100 * share, "%")


def passes(model: BenchModel) -> Iterator[Figure]:
    timings = speed.Speed(model.placement.device, GRID, CONTEXT)
    yield timings.bandwidth_figure
    with closing(model.runner()) as runner:
        yield speed.refused_paths(runner)
        yield from timings.passes(PassTimer(model, runner, CONTEXT))


def diagonal_picture(model: BenchModel) -> Iterator[Figure]:
    with closing(model.runner()) as runner:
        yield speed.refused_paths(runner)
        yield speed.picture_figure(model, GRID, picture_seconds(model, runner, GRID)[0])


def contests(model: BenchModel) -> Iterator[Figure]:
    """The race of `--max-autotune`, on enough layers that their weights outgrow the L2 cache."""
    layers = random_model(replace(model.config, layers=8), model.placement)
    with torch.inference_mode():
        for matrix, rows, seconds, refused, winner in race(layers):
            for name in [*seconds, *refused]:
                label = f"the {matrix} at {rows} rows, by {name}"
                value = 1e6 * seconds[name] if name in seconds else None
                detail = refused.get(name, "the winner" * (name == winner))
                id_ = f"{matrix}.{rows}.{name}".replace(" ", "_")
                yield Figure(id_, label, value, "µs", detail=detail)
    if not model.placement.kind.triton:
        yield from left_out("only a GPU has candidates to race")


def where_it_fits(figures: Callable[[BenchModel], Iterable[Figure]]) -> Callable[..., Any]:
    return lambda model: figures(model) if model.fits() else left_out(speed.NO_ROOM)


def test_files() -> dict[str, Path]:
    paths = sorted(ROOT.glob("tests/*/test_*.py"))
    marked = [path for path in paths if "mark.gpu" in path.read_text(encoding="utf-8")]
    return {f"tests.{path.parent.name}.{path.stem.removeprefix('test_')}": path for path in marked}


def measurements(pictures: int) -> dict[str, Step]:
    """By name, in order of worth. A name begins with its part."""

    def model(shape: str, scheme: str | None = None) -> BenchModel:
        if HAS_CARD:
            return BenchModel(ModelOptions(quantize=scheme), shape)
        demo = DEMO_FLASH if shape == "full-flash" else DEMO
        return BenchModel(ModelOptions(model=demo, quantize=scheme), None)

    schemes, steps = [None, *runnable_schemes(choose_device(None))], {}
    for scheme in schemes:
        for name in (DEMO, DEMO_FLASH):
            options = ModelOptions(model=name, quantize=scheme, kv_cache=scheme and "int8")
            step = Step(BenchModel(options, None), partial(demo_score, pictures=pictures))
            steps[f"demo.{name}.{scheme or 'plain'}"] = step
    timed = [("passes", "full", passes), ("passes", "4b", passes)]
    for part, shape, figures in [*timed, ("diagonal", "full-flash", diagonal_picture)]:
        for scheme in schemes:
            step = Step(model(shape, scheme), where_it_fits(figures))
            steps[f"{part}.{shape}.{scheme or 'plain'}"] = step
    steps["vq"] = Step(model("full"), suite.vq_figures)
    for scheme in ("int4", "int8"):
        steps[f"race.{scheme}"] = Step(model("full", scheme), contests)
    return steps


def run_step(name: str, report: Report, pictures: int) -> int:
    """In the step's own process. Returns its exit code."""
    if path := test_files().get(name):
        passed = (id_ for id_, row in report.read().items() if row["value"])
        earlier = {id_.removeprefix(f"{name}/") for id_ in passed}
        return gpu_tests(path, earlier, partial(report.add, name))
    model, figures = measurements(pictures)[name]
    failed = False
    for figure in suite.measure(suite.Section(name, model, figures(model)), GRID):
        report.add(name, figure)
        failed |= figure.kind == "failed"
    return int(failed)


def supervise(name: str, report: Report, deadline: float, longest: float) -> None:
    """Starts the step's process if there is time, and reports how it ended."""
    began = time.monotonic()
    if began >= deadline:
        return
    command = [sys.executable, "-u", __file__, *sys.argv[1:], "--step", name]
    with report.log.open("ab") as log:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
    try:
        code = process.wait(min(longest, deadline - began))
        cause = f"exit code {code}; see {report.log.name}" if code else ""
    except psutil.TimeoutExpired:
        cause = "it ran out of time"
        for one in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                one.kill()
        process.wait()
    detail = f"{time.monotonic() - began:.0f} s" + f"; {cause}" * bool(cause)
    report.add(name, Figure("finished", f"whether {name} finished", int(not cause), detail=detail))
    rows = [row for id_, row in report.read().items() if id_.startswith(f"{name}/")]
    figures = (Figure(*(row[field] for field in Figure.__dataclass_fields__)) for row in rows)
    print(printable("\n".join([name, *(one.line() for one in figures)])), flush=True)


def workers() -> int:
    """Each needs two cores, and up to 8 GiB of the card."""
    memory = torch.cuda.get_device_properties(0).total_memory if HAS_CARD else 0
    return max(1, min(torch.get_num_threads() // 2, memory // 2**33))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", metavar="DIR", type=Path, help="for report.jsonl and log.txt")
    parser.add_argument(
        "--only", metavar="LIST", help=f"some of {','.join(PARTS)}, or of their steps: passes.4b"
    )
    parser.add_argument("--seconds", type=float, default=540, help="the deadline (default: 540)")
    parser.add_argument(
        "--pictures",
        type=int,
        default=100 if HAS_CARD else 2,
        help="for each of the demo's scores (default: 100, and 2 in a rehearsal)",
    )
    parser.add_argument("--step", help=argparse.SUPPRESS)
    args = parser.parse_args()
    report = Report(args.folder.absolute())
    if args.step:
        return run_step(args.step, report, args.pictures)

    names = [*test_files(), *measurements(args.pictures)]
    if args.only is not None:
        beginnings = tuple(f"{word}." for word in args.only.split(","))
        for beginning in beginnings:
            if not any(f"{name}.".startswith(beginning) for name in names):
                parser.error(f"no step is named {beginning[:-1]!r}. They are {', '.join(names)}.")
        names = [name for name in names if f"{name}.".startswith(beginnings)]
    if args.pictures < 1:
        parser.error("--pictures must be 1 or more.")
    found = environment(choose_device(None))
    earlier = report.read().get("machine/device", {"detail": found["device"]})["detail"]
    if earlier != found["device"]:
        parser.error(f"{report.path} is from another device ({earlier}). Give another folder.")
    try:
        args.folder.mkdir(parents=True, exist_ok=True)
        for name, text in found.items():
            report.add("machine", Figure(name, name, None, detail=text))
    except OSError as error:
        parser.error(f"cannot write {report.path}: {error.strerror}.")
    print(found["device"] if HAS_CARD else "There is no GPU, so this is a rehearsal.")

    waiting = [name for name in names if report.unfinished([name]) or report.failed_tests(name)]
    # A step that hangs must leave time for the others.
    longest = args.seconds / min(2, max(1, len(waiting)))
    start = partial(supervise, report=report, deadline=BEGAN + args.seconds, longest=longest)
    for untimed, some in groupby(waiting, lambda name: name.startswith(UNTIMED)):
        pool = ThreadPoolExecutor(workers() if untimed else 1)
        try:
            list(pool.map(start, some))
        finally:  # After Ctrl-C, no further step starts.
            pool.shutdown(cancel_futures=True)

    if failed := [id_ for name in names for id_ in report.failed_tests(name)]:
        print(f"These tests failed: {', '.join(failed)}")
    if left := report.unfinished(names):
        print(f"To go on, run it again with --only {','.join(left)}")
    return int(bool(failed or left))


if __name__ == "__main__":
    sys.exit(main())
