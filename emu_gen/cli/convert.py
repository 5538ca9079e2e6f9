"""`emu-gen convert`: save a quantised model that `--model DIR` loads on its own."""

import argparse
import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from emu_gen.checkpoint.source import size_text
from emu_gen.cli import arguments, batch, streams
from emu_gen.errors import OptionError, OutOfMemoryError
from emu_gen.io import values
from emu_gen.io.terminal import json_line, printable, shell_words
from emu_gen.messages import Option
from emu_gen.request import Request

log = logging.getLogger("emu_gen")

_OF_CALIBRATION = ("pictures", "size", "column", "keep", "encoding")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="DIR", help="a new or empty folder")
    arguments.add_model_arguments(
        parser, ("model", "revision", "vq", "tokenizer", "lora", "device", "quantize")
    )
    group = parser.add_argument_group("calibration")
    group.add_argument(
        "--calibrate",
        nargs="?",
        const=True,
        metavar="PROMPTS",
        help="fit int4 to pictures that the model draws, from a prompt file as `batch` reads it "
        "(default: built-in prompts)",
    )
    group.add_argument(
        "--pictures",
        metavar="N",
        help="to calibrate on (default: 16 at 1024×1024, more if smaller)",
    )
    arguments.add_declared(group, Request, ["size"])
    batch.add_prompt_file_arguments(group)
    arguments.add_common_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from emu_gen.checkpoint.convert_target import check_apart, check_empty

    given = arguments.gather(args)
    options, as_json = arguments.model_options(given), arguments.read(given, "json", values.switch)
    if (target := arguments.read(given, "output", streams.output_path)) is None:
        raise OptionError("output", "is required: give -o the folder to write")
    calibrate = _read_calibrate(given)
    prompt_file = calibrate if isinstance(calibrate, Path) else None
    count, rows = (
        arguments.read(given, "pictures", values.whole(1, 10_000)),
        batch.row_options(given),
    )
    check_empty(target)
    check_apart(target, [values.path(one) for one in (args.config, prompt_file) if one])

    from emu_gen.calibration.prompts import read_prompts
    from emu_gen.calibration.run import Calibration
    from emu_gen.checkpoint import memory
    from emu_gen.checkpoint.convert import convert
    from emu_gen.checkpoint.preflight import inspect
    from emu_gen.model.devices import check_more_than_generating
    from emu_gen.model.placement import choose_device
    from vq_decoder.memory import is_out_of_memory

    began, device = time.perf_counter(), choose_device(options.device)
    check_more_than_generating(device, "converting")
    memory.cap(device)
    checkpoint = inspect(options)
    if options.quantize is None and checkpoint.scheme is None and not options.lora:
        log.warning("Without --quantize, the copy is as large as the source.")
    calibration = None
    if calibrate:
        calibration = Calibration(options, read_prompts(prompt_file, rows, checkpoint), count)
    elif options.quantize == "int4" and checkpoint.scheme is None:
        log.info("With --calibrate, int4 stays closer to the unquantised model.")
    try:
        start = calibration.start if calibration else None
        done = convert(checkpoint, target, options.quantize, device, start)
        measured = calibration and {
            "pictures": len(calibration.requests),
            "held_out": len(calibration.held_out),
            "kl": calibration.divergences()._asdict(),
        }
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        remedy = "Close other programs." if device.type == "cpu" else "Use --device cpu."
        raise OutOfMemoryError(f"out of memory while converting. {remedy}") from None
    report = {
        "path": str(target),
        "model": checkpoint.name,
        "quantize": done.scheme,
        "shards": done.shards,
        "bytes": {
            "source": done.source_bytes,
            "weights": done.weight_bytes,
            "folder": done.folder_bytes,
        },
        "errors": _by_kind(done.errors),
        "calibration": measured,
        "seconds": round(time.perf_counter() - began, 3),
    }
    print(json_line(report) if as_json else printable(_describe(report)))
    return 0


def _read_calibrate(given: Mapping[str, Any]) -> Path | bool:
    """The prompt file, or whether to calibrate with none."""
    try:
        calibrate: Path | bool = values.switch(given.get("calibrate", False))
    except ValueError:
        calibrate = arguments.read(given, "calibrate", values.named_path)
    if calibrate and arguments.model_options(given).quantize != "int4":
        raise OptionError("calibrate", "is for int4. Use it with ", Option("quantize", "int4"), ".")
    if not calibrate and (unused := [name for name in _OF_CALIBRATION if name in given]):
        raise OptionError(unused[0], "has an effect only with ", Option("calibrate"), ".")
    return calibrate


def _by_kind(errors: dict[str, float]) -> dict[str, dict[str, float]]:
    kinds = defaultdict(list)
    for name, error in errors.items():
        kinds[name.rpartition(".")[2]].append(error)
    return {kind: {"mean": statistics.fmean(e), "worst": max(e)} for kind, e in kinds.items()}


def _describe(report: dict[str, Any]) -> str:
    source, weights, folder = report["bytes"].values()
    lines = [
        f"Saved {report['model']} ({report['quantize'] or 'unquantised'}) in {report['path']}",
        f"Weights  {size_text(weights)}, {weights / source:.0%} of {size_text(source)}",
        f"Folder   {size_text(folder)} with the VQ network and the vocabulary",
    ]
    if measured := report["calibration"]:
        lines += [
            "",
            f"Guided KL from the unquantised model, on {measured['held_out']} held-out pictures",
            *(f"  {name:14}{kl:.3g} nats" for name, kl in measured["kl"].items()),
        ]
    elif report["errors"]:
        lines += ["", f"{'Relative error':16}{'mean':>7}{'worst':>8}"]
        for kind, error in report["errors"].items():
            lines.append(f"  {kind:14}{error['mean']:7.2%}{error['worst']:8.2%}")
    return "\n".join([*lines, "", f"Use it with --model {shell_words(report['path'])}"])
