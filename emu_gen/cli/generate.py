"""`emu-gen generate`, and through it `edit` and `ask`."""

import argparse
import logging
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from emu_gen.cli import arguments, mistakes, saved, stdio
from emu_gen.defaults import overlay
from emu_gen.errors import InputError, OptionError
from emu_gen.io import values
from emu_gen.io.terminal import json_line
from emu_gen.io.urls import KEY_VARIABLE, SERVER_VARIABLE, server_from_environment, server_or_none
from emu_gen.options import ModelOptions
from emu_gen.request import Request

if TYPE_CHECKING:
    from emu_gen.client import RemotePipeline
    from emu_gen.pipeline import Pipeline, Plan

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
            "--from",
            metavar="PICTURE",
            help="replay the settings stored in a picture; flags win. With --mask, draw that part "
            "of it again",
        )
        parser.add_argument(
            "--metadata",
            action=argparse.BooleanOptionalAction,
            help="store the settings in the picture (default: yes)",
        )
    parser.add_argument(
        "--server",
        metavar="URL",
        help=f"use a running `emu-gen serve`, or none to load the model here (default: "
        f"{SERVER_VARIABLE}, else none)",
    )
    parser.add_argument("--api-key", metavar="KEY", help=f"the server's (default: {KEY_VARIABLE})")
    arguments.add_common_arguments(parser)


def run(args: argparse.Namespace, task: str | None = None) -> int:
    from emu_gen.cli.destination import destinations
    from emu_gen.cli.replay import stored_options
    from emu_gen.cli.session import Session

    given = arguments.gather(args) | stdio.piped_options(args)
    server, own, made_with = _server(given), given, None
    if (source := given.get("from")) is not None:
        if not isinstance(source, bytes):
            source = arguments.read(given, "from", values.named_path)
        stored, made_with = stored_options(
            source, overlay(own, {"task": task}), loads_model=server is None
        )
        given = overlay(stored, own)
    elif server is None:
        given = saved.fill_in(given, args)
    if "prompt" not in given:
        raise InputError(f'no prompt. Give one, as in: emu-gen {args.command} "a red circle"')
    first = Request.from_options(overlay(arguments.request_options(given), {"task": task}))
    if advice := mistakes.file_as_prompt(args.prompt):
        log.warning("%s", advice)
    count = arguments.read(given, "n", values.whole(1, MAX_COUNT), 1)
    seeded = first.seeded()
    requests = [seeded.variant(index) for index in range(count)]
    options = arguments.model_options(given)
    as_json = arguments.read(given, "json", values.switch, False)
    places = destinations(requests, given, args.config)
    with _pipeline(server, own, options, requests, made_with) as (pipeline, plan):
        if first.seed is None:
            log.info("Seed %d.", seeded.seed)
        out = sys.stderr if as_json else sys.stdout
        session = Session(pipeline, requests, places, out, server, plan)
        session.run()
    if as_json:
        print(json_line(session.report()))
    return 0


def _server(given: Mapping[str, Any]) -> str | None:
    if "server" not in given:
        return server_from_environment()
    server: str | None = arguments.read(given, "server", server_or_none)
    return server


@contextmanager
def _pipeline(
    server: str | None,
    given: Mapping[str, Any],
    options: ModelOptions,
    requests: Sequence[Request],
    made_with: dict[str, Any] | None,
) -> Iterator[tuple["Pipeline | RemotePipeline", "Plan | None"]]:
    """`given` are the user's own options. `made_with` is the model of a replayed picture.

    The requests differ only in their seeds, so they share a plan. A server makes its own.
    """
    if server is None:
        if "api_key" in given:
            raise OptionError("api_key", "is the key of a server. Give --server too.")
        from emu_gen.checkpoint.adapter_set import read_adapter_set
        from emu_gen.cli.replay import split_adapters
        from emu_gen.pipeline import Pipeline, sizing
        from emu_gen.pipeline.plan import make_plan

        options, switched = split_adapters(options, made_with or {})
        model = sizing.find_model(options, requests[0])
        adapters = read_adapter_set(switched, model.checkpoint, options)
        plan = make_plan(requests[0], model.checkpoint, adapters=adapters)
        # It is not closed: the process ends next, which frees the model sooner.
        yield Pipeline(sizing.size_for(model, [plan.outline] * len(requests), [adapters])), plan
        return
    from emu_gen.client import RemotePipeline

    key = arguments.read(given, "api_key", values.text, os.environ.get(KEY_VARIABLE))
    with closing(RemotePipeline(server, key)) as remote:
        remote.check(arguments.model_options(given))
        if made_with is not None:
            remote.prepare_replay(made_with, given)
        yield remote, None
