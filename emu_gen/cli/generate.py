"""`emu-gen generate`, and through it `edit` and `ask`."""

import argparse
import logging
import sys
from collections.abc import Collection

from emu_gen.cli import arguments, stdio
from emu_gen.errors import InputError
from emu_gen.io import values
from emu_gen.io.terminal import json_line
from emu_gen.options import BATCH_SIZE
from emu_gen.request import Request, overlay

log = logging.getLogger("emu_gen")

MAX_COUNT = 10_000


def add_arguments(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    parser.add_argument(
        "prompt", nargs="?", metavar="PROMPT", help="what you want; - reads it from standard input"
    )
    arguments.add_request_arguments(parser, without)
    arguments.add_model_arguments(parser)
    parser.add_argument(
        "-o", "--output", metavar="PATH", help="a file, or a folder (default: under outputs/)"
    )
    parser.add_argument("--save-tokens", metavar="FILE", help="the generated ids, as a JSON list")
    if "pictures" not in without:
        parser.add_argument("-n", metavar="N", help="make N, with seeds that count up (default: 1)")
        parser.add_argument(
            "--from", metavar="PICTURE", help="replay the settings stored in a picture; flags win"
        )
        parser.add_argument(
            "--metadata",
            action=argparse.BooleanOptionalAction,
            help="store the settings in the picture (default: yes)",
        )
    arguments.add_common_arguments(parser)


def run(args: argparse.Namespace, task: str | None = None) -> int:
    from emu_gen.cli.destination import destinations
    from emu_gen.cli.replay import stored_options

    given = arguments.gather(args) | stdio.piped_options(args)
    if (source := given.get("from")) is not None:
        if not isinstance(source, bytes):
            source = arguments.read(given, "from", values.named_path)
        given = overlay(stored_options(source, given), given)
    if "prompt" not in given:
        raise InputError(f'no prompt. Give one, as in: emu-gen {args.command} "a red circle"')
    first = Request.from_options(overlay(arguments.request_options(given), {"task": task}))
    count = arguments.read(given, "n", values.whole(1, MAX_COUNT), 1)
    seeded = first.seeded()
    requests = [seeded.variant(index) for index in range(count)]
    options = arguments.model_options(given)
    as_json = arguments.read(given, "json", values.switch, False)
    places = destinations(requests, given)

    from emu_gen.cli.session import Session
    from emu_gen.pipeline import Pipeline

    pipeline = Pipeline.load(options, requests[: options.batch_size or BATCH_SIZE])
    if first.seed is None:
        log.info("Seed %d.", seeded.seed)
    session = Session(pipeline, requests, places, sys.stderr if as_json else sys.stdout)
    session.run()
    if as_json:
        print(json_line(session.report()))
    return 0
