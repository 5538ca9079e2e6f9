"""`emu-gen encode`: pictures to token streams, each sized as an edit sizes its reference."""

import argparse
import os
from pathlib import Path
from typing import Any

from emu_gen.cli import arguments, streams
from emu_gen.errors import OptionError
from emu_gen.io import files, values
from emu_gen.io.terminal import json_line, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "picture", nargs="+", metavar="PICTURE", help="or several, or a folder with its subfolders"
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="OUT",
        help=".json, .npy, or .txt for the spelled-out form; for several pictures, a folder, in "
        "which a second run goes on (default: a fresh name in outputs/)",
    )
    parser.add_argument("--area", metavar="N", help=streams.AREA_HELP)
    arguments.add_common_arguments(parser)
    arguments.add_model_arguments(parser, (*streams.SOURCES, "device"))


def run(args: argparse.Namespace) -> int:
    from emu_gen.cli.encoding import Encoder, encode_several, report_of
    from emu_gen.media.pictures import open_picture

    given = arguments.gather(args)
    as_json = arguments.read(given, "json", values.switch)
    named = [path for name in args.picture for path in files.expand(streams.input_path(name))]
    encoder = Encoder(arguments.model_options(given), arguments.read(given, "area", values.area))
    if len(named) > 1 or os.path.isdir(named[0]):  # noqa: PTH112 (Path.is_dir raises on a long name)
        return encode_several(named, _output_folder(given), encoder, as_json)

    picture = open_picture(named[0])
    files.check_writable(path := _output(given, named[0]))
    files.refuse_overwriting([path], [*named, *streams.input_files(given, args.config)])
    with streams.loaded_codec(encoder.options) as codec:
        encoder.write(path, image := encoder.encode(picture, codec))
    print(json_line(report_of(path, image.grid)) if as_json else printable(str(path)))
    return 0


def _output_folder(given: dict[str, Any]) -> Path:
    from emu_gen.stream.token_file import SUFFIXES

    fresh = files.fresh_path(streams.OUTPUTS, "tokens", "")
    folder: Path = arguments.read(given, "output", streams.output_path, fresh)
    if folder.suffix.lower() in SUFFIXES and not streams.names_a_folder(given["output"]):
        raise OptionError("output", f"several pictures need a folder, not {folder}")
    return folder


def _output(given: dict[str, Any], source: Path) -> Path:
    from emu_gen.stream.token_file import SUFFIXES

    path: Path = arguments.read(given, "output", streams.output_path, streams.OUTPUTS)
    if "output" not in given or streams.names_a_folder(given["output"]):
        return files.fresh_path(path, source.stem, ".json")
    if path.suffix.lower() not in (*SUFFIXES, ""):
        raise OptionError("output", f"{path} must end in .json, .npy or .txt (spelled out)")
    return path
