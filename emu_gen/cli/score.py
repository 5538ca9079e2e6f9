"""`emu-gen score`: how likely the model finds a picture, given a prompt."""

import argparse
from dataclasses import replace

from emu_gen.cli import arguments
from emu_gen.errors import OptionError
from emu_gen.io import values
from emu_gen.io.terminal import json_line
from emu_gen.options import OPTIONS
from emu_gen.request import Request


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("picture", metavar="PICTURE")
    parser.add_argument("--prompt", metavar="TEXT", help="the caption, or the edit's instruction")
    parser.add_argument(
        "--image", action="append", metavar="FILE", help="a reference; repeat for up to 3"
    )
    parser.add_argument(
        "--area",
        metavar="N",
        help="pixels that each picture is resized to (default: the task's, unless the picture "
        "carries its codes)",
    )
    arguments.add_model_arguments(parser, [name for name in OPTIONS if name != "batch_size"])
    arguments.add_common_arguments(parser)


def run(args: argparse.Namespace) -> int:
    given = arguments.gather(args)
    if "prompt" not in given:
        raise OptionError("prompt", "is required: give the text that the picture should show")
    request = Request.from_options(arguments.request_options(given))
    options = arguments.model_options(given)
    as_json = arguments.read(given, "json", values.switch)
    path = arguments.read(given, "picture", values.named_path)

    from emu_gen.media.pictures import open_picture
    from emu_gen.pipeline import Pipeline

    picture = open_picture(path)
    with Pipeline.load(options, [replace(request, guidance=1, max_text_tokens=0)]) as pipeline:
        nats = pipeline.score(picture, request.prompt, images=request.images, area=request.area)
    print(json_line({"nats_per_code": nats}) if as_json else f"{nats:.4f} nats a code")
    return 0
