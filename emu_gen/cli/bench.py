"""`emu-gen bench`."""

import argparse
import logging
from typing import Any

from emu_gen import options
from emu_gen.cli import arguments
from emu_gen.errors import OptionError
from emu_gen.io import values
from emu_gen.io.terminal import json_line, printable
from emu_gen.sizes import MAX_SIDE, grid_for_size

log = logging.getLogger("emu_gen")

SHAPES = ("full", "4b", "medium", "full-flash", "medium-flash")
USUAL = ("start", "baseline", "passes", "windows", "vq")
SECTIONS = (*USUAL, "peers", "quality", "lags")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape",
        metavar="NAME",
        help="random weights: full (34B; the default on a GPU), 4b, or medium (0.9B; on a CPU); "
        "for diagonals, full-flash or medium-flash",
    )
    parser.add_argument(
        "--only",
        metavar="LIST",
        help=f"some of {','.join(SECTIONS)} (default: all but the last three)",
    )
    parser.add_argument("--size", metavar="WxH", help="of the timed pictures (default: 128x128)")
    parser.add_argument(
        "--context", metavar="N", help="cached tokens (default: 2000, and 500 on a CPU)"
    )
    arguments.add_model_arguments(parser, set(options.OPTIONS) - {"batch_size"})
    arguments.add_common_arguments(parser)


def _sections(value: Any) -> list[str]:
    names = value if isinstance(value, list) else str(value).split(",")
    return [values.one_of(SECTIONS)(name) for name in names]


def run(args: argparse.Namespace) -> int:
    given = arguments.gather(args)
    model = arguments.model_options(given)
    shape = arguments.read(given, "shape", values.one_of(SHAPES))
    sections = arguments.read(given, "only", _sections, USUAL)
    width, height = arguments.read(given, "size", values.size, (128, 128))
    context = arguments.read(given, "context", values.whole(10))
    as_json = arguments.read(given, "json", values.switch, False)
    if shape and model.model:
        raise OptionError("shape", "makes random weights. Give it or --model, not both.")
    for name in ("vq", "tokenizer"):
        if name in given and not model.model:
            raise OptionError(name, "belongs to a checkpoint. Give --model too.")

    from emu_gen.bench import suite
    from emu_gen.bench.model import BenchModel
    from emu_gen.model.devices import check_more_than_generating
    from emu_gen.model.placement import place

    placement = place(model)
    check_more_than_generating(placement.device, "benchmarks")
    is_wide = placement.kind.wide
    measured = BenchModel(
        model, None if model.model else shape or ("full" if is_wide else "medium")
    )
    grid = grid_for_size(width, height, measured.vq_config.stride)
    if max(grid) > MAX_SIDE or 2 * grid.tokens + 64 > measured.config.max_positions:
        raise OptionError("size", "is too large for an edit within the model's positions")

    def show(line: str) -> None:
        if as_json:  # Standard output is kept for the one document.
            log.info("%s", line)
        else:
            print(printable(line), flush=True)

    machine, rows, section = suite.describe(measured), [], None
    show("; ".join(f"{name}: {value}" for name, value in machine.items()))
    try:
        for row in suite.run(measured, sections, grid, context or (2000 if is_wide else 500)):
            rows.append(row)
            if row.section != section:
                section = row.section
                show(f"\n{section}")
            show(row.line())
    finally:  # Minutes of figures outlive Ctrl-C or a fault.
        if as_json:
            print(json_line({"machine": machine, "rows": [row.to_json() for row in rows]}))
    return int(any(row.kind == "failed" for row in rows))
