"""`emu-gen train`: fine-tune a model on pictures, edit pairs or stories.

`distill` shares all but its data.
"""

import argparse
import importlib.util
import logging
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from emu_gen.cli import arguments
from emu_gen.errors import EmuError, InputError, OptionError
from emu_gen.io import values
from emu_gen.io.terminal import json_line, print_error, printable
from emu_gen.messages import Message
from emu_gen.options import ModelOptions
from emu_gen.tasks import INTERLEAVED
from emu_gen.training.options import OPTIONS, TrainOptions

if TYPE_CHECKING:
    from emu_gen.training.examples import DataSource
    from emu_gen.training.processes import Processes
    from emu_gen.training.run import Outcome, RunPlan

log = logging.getLogger("emu_gen")

_LIBRARIES = ("transformers", "peft", "accelerate", "matplotlib")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        nargs="?",
        metavar="DATA",
        help="a folder of captioned pictures or of stories, or a metadata.jsonl or .csv",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="DIR",
        help="becomes the adapter, or with --full the model. DIR/best is its best step",
    )
    data = parser.add_argument_group("data")
    data.add_argument("--prompt", metavar="TEXT", help="the caption of pictures that have none")
    data.add_argument(
        "--task", metavar="TASK", help="of stories: story (default), howto, explore or vla"
    )
    data.add_argument(
        "--column",
        action="append",
        metavar="ROLE=NAME",
        help="the column that is file_name, text, reference or unused; repeat for more",
    )
    data.add_argument(
        "--caption-lines",
        metavar="HOW",
        help="join if a caption's lines are one text, alternatives if each is a caption of its own",
    )
    data.add_argument("--encoding", metavar="NAME", help="of the captions (default: detected)")
    arguments.add_declared(parser.add_argument_group("training"), TrainOptions, OPTIONS)
    add_base_arguments(parser)


def add_base_arguments(parser: argparse.ArgumentParser, *more: str) -> None:
    model = ("model", "revision", "vq", "tokenizer", "device", "dtype", *more)
    arguments.add_model_arguments(parser, model)
    parser.add_argument(
        "--quantize", metavar="int4", help="keep the base weights in 4 bits (QLoRA, with NF4)"
    )
    parser.add_argument(
        "--lora",
        action="append",
        metavar="ADAPTER[:SCALE]",
        help="go on from this adapter, with its rank and the examples that it held out",
    )
    arguments.add_common_arguments(parser)


def run(args: argparse.Namespace) -> int:
    given = arguments.gather(args)
    options = TrainOptions(**{name: given[name] for name in OPTIONS if name in given})
    if "data" not in given:
        raise InputError("no data. Give a folder, as in: emu-gen train my-pictures -o my-style")
    model, folder = read_base_and_output(given)
    data = _data_source(given)

    from emu_gen.training.fine_tuning import plan_fine_tuning

    return run_plan(partial(plan_fine_tuning, data, folder, model, options), folder, given)


def read_base_and_output(given: Mapping[str, Any]) -> tuple[ModelOptions, Path]:
    """It also checks that the libraries for training are installed."""
    # Here `batch_size` counts a step's examples, and not the requests in a pass.
    model = arguments.model_options({k: v for k, v in given.items() if k != "batch_size"})
    if (folder := arguments.read(given, "output", values.named_path)) is None:
        raise OptionError("output", "is required: give -o the folder to write")
    needed = _LIBRARIES + ("bitsandbytes",) * (model.quantize is not None)
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise InputError(f"training needs {', '.join(missing)}: pip install 'emu-gen[train]'")
    return model, folder


def run_plan(
    make_plan: "Callable[[Processes], RunPlan]", folder: Path, given: Mapping[str, Any]
) -> int:
    as_json, began = arguments.read(given, "json", values.switch), time.perf_counter()

    from emu_gen.training import run as training
    from emu_gen.training.processes import joined

    with joined() as processes:
        try:
            outcome = training.run(make_plan, folder, processes)
        except EmuError as error:
            if error is not processes.agreed_error or processes.size == 1:
                raise
            # The launcher stops all processes when one exits, so none may exit before this is said.
            if processes.is_first:
                print_error(error.message)
            processes.gather(None)
            return error.exit_code
    if processes.is_first:
        try:
            if outcome.was_finished:
                log.info("%s holds the finished result of this command.", folder)
            elif outcome.plan.sample_paths:
                _make_samples(outcome)
        finally:  # The result is saved, also if the samples are interrupted.
            report = _report(outcome, folder, time.perf_counter() - began)
            print(json_line(report) if as_json else printable(_describe(report, outcome)))
    return 0


def _make_samples(outcome: "Outcome") -> None:
    """The result is saved by now, so a failure here is only a note."""
    log.info("The result is saved. Making samples in %s.", outcome.plan.sample_paths[0].parent)
    try:
        outcome.sampler.make_samples()
    except EmuError as error:
        log.warning(Message("No sample pictures were made: ", error.message))


def _data_source(given: Mapping[str, Any]) -> "DataSource":
    from emu_gen.training.examples import DataSource

    return DataSource(
        arguments.read(given, "data", values.named_path),
        arguments.read(given, "prompt", values.text),
        arguments.read(given, "task", values.one_of(INTERLEAVED), "story"),
        arguments.read(given, "column", _columns, {}),
        arguments.read(given, "encoding", values.encoding),
        arguments.read(given, "caption_lines", values.one_of(("join", "alternatives"))),
    )


def _columns(given: Any) -> dict[str, list[str]]:
    """From the flags' ROLE=NAME, or from a config file's mapping of roles to names."""
    from emu_gen.training.metadata import ROLES

    def listed(value: Any) -> list[str]:
        return [str(one) for one in (value if isinstance(value, list) else [value])]

    if isinstance(given, dict):
        given = [f"{role}={name}" for role, names in given.items() for name in listed(names or "")]
    columns: dict[str, list[str]] = {}
    for role, _, name in (pair.partition("=") for pair in listed(given)):
        if role.strip() not in ROLES or not name:
            raise ValueError(f"must be ROLE=NAME, where ROLE is one of {', '.join(ROLES)}")
        columns.setdefault(role.strip(), []).append(name)
    return columns


def _report(outcome: "Outcome", folder: Path, seconds: float) -> dict[str, Any]:
    from emu_gen.training.samples import sheet_path

    plan, (training, held, _) = outcome.plan, outcome.plan.split
    history, recent = outcome.history, outcome.history.losses[-10:]
    held_out = best = None
    if found := outcome.results.best:
        best = {"step": found.step, "loss": found.loss, "path": found.path and str(found.path)}
    if history.evaluations:
        before, after = history.evaluations[0], history.evaluations[-1]
        held_out = {
            "examples": [plan.names[index] for index in held],
            "loss_before": before.loss,
            "loss": after.loss,
            "nats_per_code": after.nats_per_code,
        }
    return {
        "path": str(folder),
        "model": plan.model.model,
        "full": plan.hyperparameters.rank is None,
        "lag": plan.hyperparameters.lag,
        "steps": len(history.losses),
        "examples": len(training),
        "loss": sum(recent) / len(recent),
        "held_out": held_out,
        "best": best,
        "samples": [str(path) for path in plan.sample_paths if path.is_file()],
        "sheet": str(sheet) if (sheet := sheet_path(folder)).is_file() else None,
        "seconds": round(seconds, 3),
    }


def _describe(report: Mapping[str, Any], outcome: "Outcome") -> str:
    measure = f"KL from raster order at lag {report['lag']}" if report["lag"] else "loss"
    loss = f"After step {report['steps']:,}: {measure} {report['loss']:.4f}"
    if held_out := report["held_out"]:
        loss += f", held out {held_out['loss']:.4f} ({held_out['loss_before']:.4f} at the start)"
    return f"{loss}.\n{outcome.results.advice()}"
