"""`emu-gen convert`: save a quantised model that `--model DIR` loads on its own."""

import argparse
import logging
import shlex
import statistics
import time
from collections import defaultdict
from typing import Any

from emu_gen.checkpoint.source import size_text
from emu_gen.cli import arguments, streams
from emu_gen.errors import OptionError, OutOfMemoryError
from emu_gen.io import values
from emu_gen.io.terminal import json_line, printable

log = logging.getLogger("emu_gen")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="DIR", help="a new or empty folder")
    arguments.add_model_arguments(
        parser, ("model", "revision", "vq", "tokenizer", "lora", "device", "quantize")
    )
    arguments.add_common_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from emu_gen.checkpoint.convert_target import check_apart, check_empty

    given = arguments.gather(args)
    options, as_json = arguments.model_options(given), arguments.read(given, "json", values.switch)
    if (target := arguments.read(given, "output", streams.output_path)) is None:
        raise OptionError("output", "is required: give -o the folder to write")
    check_empty(target)
    check_apart(target, [values.path(args.config)] if args.config else [])

    from emu_gen.checkpoint.convert import convert
    from emu_gen.checkpoint.preflight import inspect
    from emu_gen.model.placement import choose_device
    from vq_decoder.memory import is_out_of_memory

    began, device, checkpoint = time.perf_counter(), choose_device(options.device), inspect(options)
    if options.quantize is None and checkpoint.scheme is None and not options.lora:
        log.warning("Without --quantize, the copy is as large as the source.")
    try:
        done = convert(checkpoint, target, options.quantize, device)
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
        "seconds": round(time.perf_counter() - began, 3),
    }
    print(json_line(report) if as_json else printable(_describe(report)))
    return 0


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
    if report["errors"]:
        lines += ["", f"{'Relative error':16}{'mean':>7}{'worst':>8}"]
        for kind, error in report["errors"].items():
            lines.append(f"  {kind:14}{error['mean']:7.2%}{error['worst']:8.2%}")
    return "\n".join([*lines, "", f"Use it with --model {shlex.quote(report['path'])}"])
