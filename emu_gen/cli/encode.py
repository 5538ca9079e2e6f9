"""`emu-gen encode`: a picture to a token stream, sized as an edit sizes its reference."""

import argparse
from pathlib import Path
from typing import Any

from emu_gen.cli import arguments, streams
from emu_gen.errors import OptionError
from emu_gen.io import files, values
from emu_gen.io.terminal import json_line, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("picture", metavar="PICTURE")
    parser.add_argument(
        "-o",
        "--output",
        metavar="OUT",
        help=".json, .npy, or .txt for the spelled-out form (default: a fresh name in outputs/)",
    )
    parser.add_argument("--area", metavar="N", help=streams.AREA_HELP)
    arguments.add_common_arguments(parser)
    arguments.add_model_arguments(parser, (*streams.SOURCES, "device"))


def run(args: argparse.Namespace) -> int:
    from emu_gen.checkpoint.locate import find_vocabulary
    from emu_gen.media.pictures import open_picture
    from emu_gen.stream.token_file import write_tokens
    from emu_gen.stream.writer import image_tokens

    given = arguments.gather(args)
    options = arguments.model_options(given)
    area = arguments.read(given, "area", values.area)
    as_json = arguments.read(given, "json", values.switch)
    source = streams.input_path(args.picture)
    picture = open_picture(source)
    streams.reference_grid(picture, area, options)  # refuses a bad area before anything loads
    files.check_writable(path := _output(given, source))
    tokenizer, vocabulary = find_vocabulary(options)

    with streams.painting(options) as painter:
        from emu_gen.pipeline.references import prepare

        (default, _), codec = streams.reference_scale(options), painter.network
        sized = prepare(picture, area or default, codec.config.stride, codec.fingerprint, not area)
        image = painter.encode(sized)
    ids = image_tokens(vocabulary, image.grid, image.codes)
    write_tokens(path, ids, vocabulary, tokenizer)
    report = {"path": str(path), "grid": image.grid, "tokens": len(ids)}
    print(json_line(report) if as_json else printable(str(path)))
    return 0


def _output(given: dict[str, Any], source: Path) -> Path:
    from emu_gen.stream.token_file import SUFFIXES

    path: Path = arguments.read(given, "output", streams.output_path, streams.OUTPUTS)
    if "output" not in given or streams.names_a_folder(given["output"]):
        return files.fresh_path(path, source.stem, ".json")
    if path.suffix.lower() not in (*SUFFIXES, ""):
        raise OptionError("output", f"{path} must end in .json, .npy or .txt (spelled out)")
    return path
