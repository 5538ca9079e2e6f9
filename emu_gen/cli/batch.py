"""`emu-gen batch`."""

import argparse
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from emu_gen.batch.cluster import connection
from emu_gen.batch.columns import ColumnOptions, read_renamed
from emu_gen.batch.folder import BatchFolder
from emu_gen.batch.layouts import LAYOUTS, MANIFEST, SHEET, OutputLayout
from emu_gen.batch.report import STATUSES
from emu_gen.batch.rows import RowOptions, read_count
from emu_gen.batch.run import BatchOptions, BatchSummary, run_batch
from emu_gen.batch.shards import ALL_ROWS, read_shard
from emu_gen.batch.sweeps import read_axes
from emu_gen.cli import arguments, saved
from emu_gen.errors import EmuError, InputError, OptionError
from emu_gen.io import torchrun, values
from emu_gen.io.terminal import json_line, printable
from emu_gen.request import SEEDS

log = logging.getLogger("emu_gen")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    switch: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
    parser.add_argument(
        "file",
        nargs="?",
        metavar="FILE",
        help="prompts as text, CSV, Excel, JSON, JSON Lines or YAML; or a folder of .txt files; "
        "or with --prompt, a folder of pictures, for which --mask may be a folder of masks",
    )
    parser.add_argument("-o", "--output", metavar="DIR", help="the same command resumes it")
    parser.add_argument("-n", metavar="N", help="answers for each row (default: 1; benchmarks: 4)")
    parser.add_argument("--prompt", metavar="TEXT", help="for each picture, or row without one")
    parser.add_argument(
        "--vary",
        action="append",
        metavar="OPTION=VALUES",
        help="make every row with each value, as in guidance=1,3,5, seed=1..4 or "
        "lora=none,ink:0.5,ink; repeat for a grid",
    )
    parser.add_argument("--limit", metavar="N", help="make the first N rows only (default: all)")
    parser.add_argument("--layout", metavar="NAME", help="plain (default), geneval or dpg")
    parser.add_argument("--format", metavar="NAME", help="png (default), jpg, webp or tif")
    add_prompt_file_arguments(parser)
    parser.add_argument(
        "--metadata",
        **switch,
        help="store settings in pictures (default: yes); --no-metadata also removes those of "
        "earlier runs, and every copy of a reference",
    )
    parser.add_argument("--dry-run", **switch, help="check the rows, the model and the folder only")
    arguments.add_request_arguments(parser)
    arguments.add_model_arguments(parser)
    group = parser.add_argument_group("several processes")
    group.add_argument(
        "--shard", metavar="I/N", help="every Nth row from row I; auto asks Slurm or torchrun"
    )
    group.add_argument("--ray", metavar="ADDRESS", help="a Ray cluster, or local to start one")
    group.add_argument("--workers", metavar="N", help="with --ray (default: as the GPUs allow)")
    arguments.add_common_arguments(parser)


def add_prompt_file_arguments(parser: Any) -> None:
    """For every command that reads a prompt file. `row_options` reads them."""
    parser.add_argument(
        "--column",
        action="append",
        metavar="OURS=THEIRS",
        help="say which of the file's columns is which, as in prompt=prompt_en",
    )
    parser.add_argument(
        "--keep", action="append", metavar="COLUMN", help="carry it into the manifest as data"
    )
    parser.add_argument(
        "--encoding", metavar="NAME", help="of the prompt file, such as cp1252 (default: detected)"
    )


def run(args: argparse.Namespace) -> int:
    given = arguments.gather(args)
    as_json = arguments.read(given, "json", values.switch, False)
    options = _batch_options(given, args)
    summary = run_batch(options)
    home, progress, counts = options.folder.home, summary.progress, summary.counts
    if options.dry_run:
        log.info("All checks passed. %d of %d are to be made.", progress.total, counts.total())
    else:
        log.info("%s", _in_words(summary, options))
    if as_json:
        report = {
            "output": str(options.folder.output),
            "manifest": None if options.dry_run else str(home / MANIFEST),
            "sheet": None if options.dry_run else str(home / SHEET),
            "seed": options.seed if options.dry_run else summary.batch.seed,
            "rows": len({row.index for row in summary.batch.rows}),
            "made": progress.made,
        }
        print(json_line(report | {status: counts[status] for status in STATUSES}))
    elif not options.dry_run:
        print(printable(str(home / SHEET)))
    if progress.failed:
        raise EmuError(
            f"{progress.failed} of {progress.total} failed. {home / MANIFEST} has the causes, "
            "and the same command tries them again."
        )
    if gone := 0 if options.dry_run else sum(1 for _ in summary.batch.unfinished(options.shard)):
        raise EmuError(
            f"{gone:,} outputs are gone from {options.folder.output}: they were removed while the "
            "batch ran. The same command makes them again."
        )
    return 0


def _in_words(summary: BatchSummary, options: BatchOptions) -> str:
    counts = summary.counts
    words = f"Made {summary.progress.made:,}. {counts['done']:,} of {counts.total():,} are done"
    reasons = ["left to other shards"] if options.shard.count > 1 else []
    reasons += ["beyond --limit"] if options.limit else []
    if reasons and (others := counts.total() - counts["done"] - summary.progress.failed):
        words += f", and {others:,} {'is' if others == 1 else 'are'} {' or '.join(reasons)}"
    return f"{words}."


def _batch_options(given: Mapping[str, Any], args: argparse.Namespace) -> BatchOptions:
    example = "as in: emu-gen batch prompts.txt -o outputs/first"
    if "output" not in given:
        raise InputError(f"no folder. Give one, {example}")
    layout = OutputLayout(
        arguments.read(given, "layout", values.one_of(LAYOUTS), "plain"),
        arguments.read(given, "format", _format, "png"),
    )
    rows = layout.row_options(row_options(given, arguments.origin_of(args, "vary")))
    source = arguments.read(given, "file", values.named_path)
    output = arguments.read(given, "output", values.named_path)
    if source is None and not rows.has_prompt:
        raise InputError(f"no prompts. Give --prompt or a prompt file, {example}")
    if source and rows.has_prompt and source.is_dir() and source.resolve() == output.resolve():
        raise OptionError("output", "the next run would edit the results too. Give another folder.")
    folder = BatchFolder(output, layout, arguments.read(given, "metadata", values.switch, True))
    model = arguments.model_options(saved.for_batch(given, args, folder))
    ranks = model.tensor_parallel or 1
    options = BatchOptions(
        source,
        folder,
        rows,
        model,
        seed=arguments.read(given, "seed", values.whole(0, SEEDS - 1)),
        limit=arguments.read(given, "limit", values.whole(1)),
        dry_run=arguments.read(given, "dry_run", values.switch, False),
        shard=read_shard(given["shard"], ranks) if "shard" in given else ALL_ROWS,
        ray=arguments.read(given, "ray", values.text),
        workers=arguments.read(given, "workers", values.whole(1, 10_000)),
    )
    if options.ray is not None:
        if "shard" in given:
            raise OptionError("shard", "Ray assigns the rows itself. Give one of the two.")
        connection.check_options(options.ray, model)
    elif options.workers is not None:
        raise OptionError("workers", "counts Ray's workers. Add --ray local, or an address.")
    launch = torchrun.launch()
    if launch and launch.replica(ranks)[1] > 1 and "shard" not in given:
        raise OptionError("shard", "under torchrun, all would make every row. Add --shard auto.")
    return options


def row_options(given: Mapping[str, Any], adapters_folder: Path = Path()) -> RowOptions:
    defaults = {k: v for k, v in arguments.request_options(given).items() if k != "seed"}
    if "image" in defaults:  # a Ray worker has another working directory
        defaults["image"] = [path.absolute() for path in arguments.read(given, "image", _paths)]
    if "mask" in defaults:
        defaults["mask"] = arguments.read(given, "mask", values.named_path).absolute()
    if not arguments.read(given, "keep_size", values.switch):
        defaults.pop("keep_size", None)  # so that --no-keep-size changes no digest
    if "prompt" in defaults and not arguments.read(given, "prompt", values.text).strip():
        raise OptionError("prompt", "is empty. Say what you want to see.")
    renamed = arguments.read(given, "column", read_renamed, ())
    return RowOptions(
        defaults,
        arguments.read(given, "n", read_count),
        ColumnOptions(renamed, tuple(arguments.read(given, "keep", _columns, []))),
        arguments.read(given, "vary", partial(read_axes, folder=adapters_folder), ()),
        encoding=arguments.read(given, "encoding", values.encoding),
    )


def _format(value: Any) -> str:
    name = str(value).lower().lstrip(".").replace("jpeg", "jpg").replace("tiff", "tif")
    return str(values.one_of(("png", "jpg", "webp", "tif"))(name))


def _paths(value: Any) -> list[Any]:
    return [values.named_path(one) for one in value]


def _columns(value: Any) -> list[str]:
    listed = value if isinstance(value, list) else [value]
    return [name.strip() for one in listed for name in values.text(one).split(",")]
