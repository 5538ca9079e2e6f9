"""`emu-gen serve`."""

import argparse
import importlib.util
import logging
import os
from contextlib import closing
from functools import partial

from emu_gen.cli import arguments
from emu_gen.errors import InputError, OptionError
from emu_gen.io import values
from emu_gen.request import check_options
from emu_gen.server.access import KEY_VARIABLE, AccessPolicy, read_origins
from emu_gen.server.adapters import read_named
from emu_gen.server.address import bind, url_of

log = logging.getLogger("emu_gen")

HOST, PORT, MAX_QUEUE = "127.0.0.1", 8000, 64
_PACKAGES = ("fastapi", "uvicorn", "python_multipart", "prometheus_client")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The request options are defaults, for callers who do not give their own."
    parser.add_argument("--host", metavar="H", help=f"the address to listen on (default: {HOST})")
    parser.add_argument("--port", metavar="P", help=f"0 takes a free one (default: {PORT})")
    parser.add_argument(
        "--api-key",
        metavar="KEY",
        help=f"what callers must send; needed on any address but loopback (or set {KEY_VARIABLE})",
    )
    parser.add_argument(
        "--no-api-key", action="store_true", default=None, help="let everyone in, on any address"
    )
    parser.add_argument(
        "--allow-origin",
        metavar="ORIGIN",
        action="append",
        help="let that site's pages call the API, as in https://example.com; repeat for more",
    )
    parser.add_argument(
        "--adapter",
        metavar="NAME=PATH[:SCALE]",
        action="append",
        help="offer a PEFT adapter, which a request chooses with `model: NAME`; repeat for more",
    )
    parser.add_argument(
        "--max-queue", metavar="N", help=f"answers that may wait for a place (default: {MAX_QUEUE})"
    )
    parser.add_argument(
        "--page", action=argparse.BooleanOptionalAction, help="serve the web page (default: yes)"
    )
    parser.add_argument(
        "--metadata",
        action=argparse.BooleanOptionalAction,
        help="put the prompt and the settings in each picture (default: yes)",
    )
    parser.add_argument("--config", metavar="FILE", help="options in YAML; flags win over it")
    arguments.add_model_arguments(parser)
    callers_own = ("image", "task", "seed", "keep_size", "mask_mode", "extend", "logprobs")
    arguments.add_request_arguments(parser, callers_own)


def run(args: argparse.Namespace) -> int:
    given = arguments.gather(args)
    if not (host := arguments.read(given, "host", values.text, HOST).strip().strip("[]")):
        raise OptionError("host", f"is empty. Give an address, such as {HOST}.")
    port = arguments.read(given, "port", values.whole(0, 65535), PORT)
    max_queue = arguments.read(given, "max_queue", values.whole(0), MAX_QUEUE)
    page = arguments.read(given, "page", values.switch, True)
    metadata = arguments.read(given, "metadata", values.switch, True)
    key = arguments.read(given, "api_key", values.text, os.environ.get(KEY_VARIABLE) or None)
    without_key = arguments.read(given, "no_api_key", values.switch, False)
    origins = arguments.read(given, "allow_origin", read_origins, ())
    access = AccessPolicy.for_host(host, key, without_key, origins)
    folder = arguments.origin_of(args, "adapter")
    named = arguments.read(given, "adapter", partial(read_named, folder=folder), {})
    options, defaults = arguments.model_options(given), arguments.request_options(given)
    defaults = check_options(defaults)
    for package in _PACKAGES:
        if importlib.util.find_spec(package) is None:
            raise InputError(f"serve needs {package}: pip install 'emu-gen[serve]'")

    with bind(host, port) as bound:
        from emu_gen.pipeline.sizing import find_model
        from emu_gen.server.app import create_app
        from emu_gen.server.engine_loop import EngineLoop
        from emu_gen.server.planning import load_pipeline, read_adapters
        from emu_gen.server.process import listening, stopping_on_signals

        model = find_model(options)
        adapters = read_adapters(model, named)
        with closing(load_pipeline(model, defaults, adapters.values())) as pipeline:
            engine = EngineLoop(pipeline, max_queue)
            app = create_app(engine, access, defaults, adapters, page, metadata)
            with stopping_on_signals(engine), listening(app, bound, engine):
                log.info("Serving %s on %s", pipeline.checkpoint.name, url_of(bound))
                engine.run()
    return 0
