"""`emu-gen parse`: check a token stream and list its segments, with no torch."""

import argparse
from pathlib import Path
from typing import Any

from emu_gen.cli import arguments, streams
from emu_gen.errors import InputError, OptionError
from emu_gen.io import files, values
from emu_gen.io.terminal import json_line, printable
from emu_gen.options import ModelOptions
from emu_gen.stream.parser import ImageSegment, Segment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=streams.STREAM_HELP)
    parser.add_argument(
        "--reference", metavar="PICTURE", help="also check that the grid is the one this gives"
    )
    parser.add_argument("--area", metavar="N", help=f"with --reference: {streams.AREA_HELP}")
    arguments.add_common_arguments(parser)
    arguments.add_model_arguments(parser, streams.SOURCES)


def run(args: argparse.Namespace) -> int:
    from emu_gen.checkpoint.locate import find_vocabulary
    from emu_gen.stream import token_file

    given = arguments.gather(args)
    options = arguments.model_options(given)
    area = arguments.read(given, "area", values.area)
    reference = arguments.read(given, "reference", values.named_path)
    as_json = arguments.read(given, "json", values.switch)
    if area and not reference:
        raise OptionError("area", "sizes the picture of --reference, and none is given")
    path = streams.input_path(args.file)
    data = files.read_bytes(path, token_file.LIMIT)
    tokenizer, vocabulary = find_vocabulary(options)
    segments = token_file.read_segments(data, str(path), vocabulary, tokenizer)
    if reference:
        _check_grids(segments, str(path), reference, area, options)
    if as_json:
        print(json_line({"segments": [_as_json(segment) for segment in segments]}))
    else:
        print("\n".join(map(_as_line, segments)) or "no segments")
    return 0


def _check_grids(
    segments: list[Segment], name: str, reference: Path, area: int | None, options: ModelOptions
) -> None:
    from emu_gen.media.pictures import open_picture

    wanted = streams.reference_grid(open_picture(reference), area, streams.reference_scale(options))
    grids = [segment.grid for segment in segments if isinstance(segment, ImageSegment)]
    if not grids:
        raise InputError(f"{name} has no image to compare with {reference}")
    for number, grid in enumerate(grids, 1):
        if grid != wanted:
            raise InputError(
                f"{name}: image {number} is {grid}, but {reference} gives {wanted}. "
                "If the run had another area, give --area."
            )


def _as_json(segment: Segment) -> dict[str, Any]:
    if isinstance(segment, ImageSegment):
        return {"type": "image", "grid": segment.grid}
    content = {"ids": segment.ids} if segment.text is None else {"text": segment.text}
    return {"type": segment.kind, **content}


def _as_line(segment: Segment) -> str:
    if isinstance(segment, ImageSegment):
        content = f"{segment.grid} (rows*columns)"
    elif segment.text is None:
        content = f"ids {list(segment.ids)}"
    else:
        content = printable(segment.text).replace("\n", "\n" + " " * 12)
    return f"{segment.kind:<12}{content}"
