"""`emu-gen encode`: pictures to token streams, each sized as an edit sizes its reference."""

import argparse
import os
from pathlib import Path
from typing import Any

from emu_gen.cli import arguments, streams
from emu_gen.errors import InputError, OptionError
from emu_gen.io import files, values
from emu_gen.io.terminal import json_line, printable
from emu_gen.tables.paths import is_picture


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("picture", nargs="+", metavar="PICTURE", help="or several, or a folder")
    parser.add_argument(
        "-o",
        "--output",
        metavar="OUT",
        help=".json, .npy, or .txt for the spelled-out form; for several pictures, a folder "
        "(default: a fresh name in outputs/)",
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
    named = [streams.input_path(name) for name in args.picture]
    sources = [source for path in named for source in _pictures(path)]
    is_single = len(named) == 1 and sources == named
    # A pipe can be read only once. Files are read again later, so that memory stays flat.
    piped = {source: open_picture(source) for source in sources if not source.is_file()}
    scale = streams.reference_scale(options)
    for source in sources:  # a bad picture or area is refused before anything loads
        streams.reference_grid(piped.get(source) or open_picture(source), area, scale)
    paths = [_output(given, sources[0])] if is_single else _outputs(given, sources)
    for path in paths:
        files.check_writable(path)
    files.refuse_overwriting(paths, [*sources, *streams.input_files(given, args.config)])
    tokenizer, vocabulary = find_vocabulary(options)

    reports = []
    with streams.loaded_codec(options) as codec:
        from emu_gen.pipeline.references import prepare

        network = codec.network
        for source, path in zip(sources, paths, strict=True):
            picture, stride = piped.get(source) or open_picture(source), network.config.stride
            sized = prepare(picture, area or scale.area, stride, network.fingerprint, not area)
            image = codec.encode(sized)
            ids = image_tokens(vocabulary, image.grid, image.codes)
            write_tokens(path, ids, vocabulary, tokenizer)
            reports.append({"path": str(path), "grid": image.grid, "tokens": len(ids)})
            if not as_json:
                print(printable(str(path)), flush=True)
    if as_json:
        items = [{"picture": str(s)} | one for s, one in zip(sources, reports, strict=True)]
        print(json_line(reports[0] if is_single else {"items": items}))
    return 0


def _pictures(path: Path) -> list[Path]:
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return [path]
    if found := [one for one in files.list_folder(path) if is_picture(one.name) and one.is_file()]:
        return found
    raise InputError(f"{path} has no pictures. Its subfolders are not searched.")


def _outputs(given: dict[str, Any], sources: list[Path]) -> list[Path]:
    """Each file has its picture's name, and replaces none: a .json beside a picture is common."""
    from emu_gen.stream.token_file import SUFFIXES

    fresh = files.fresh_path(streams.OUTPUTS, "tokens", "")
    folder: Path = arguments.read(given, "output", streams.output_path, fresh)
    if folder.suffix.lower() in SUFFIXES and not streams.names_a_folder(given["output"]):
        raise OptionError("output", f"several pictures need a folder, not {folder}")
    by_name: dict[str, Path] = {}
    for source in sources:
        if other := by_name.get(name := source.stem.casefold()):
            raise InputError(
                f"{other} and {source} would both give {source.stem}.json. Encode them apart."
            )
        by_name[name] = source
    paths = [folder / f"{source.stem}.json" for source in sources]
    if taken := next(filter(os.path.lexists, paths), None):
        raise OptionError("output", f"{taken} is there already. Choose another folder.")
    return paths


def _output(given: dict[str, Any], source: Path) -> Path:
    from emu_gen.stream.token_file import SUFFIXES

    path: Path = arguments.read(given, "output", streams.output_path, streams.OUTPUTS)
    if "output" not in given or streams.names_a_folder(given["output"]):
        return files.fresh_path(path, source.stem, ".json")
    if path.suffix.lower() not in (*SUFFIXES, ""):
        raise OptionError("output", f"{path} must end in .json, .npy or .txt (spelled out)")
    return path
