"""`emu-gen decode`: a token stream, or one of BAAI's story files, to pictures."""

import argparse
import logging
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from emu_gen.cli import arguments, streams
from emu_gen.errors import EmuError, InputError, OptionError
from emu_gen.io import files, values
from emu_gen.io.terminal import json_line, printable
from emu_gen.options import ModelOptions
from emu_gen.stream.parser import ImageSegment, TextSegment

if TYPE_CHECKING:
    from PIL.Image import Image

    from emu_gen.media.settings import Settings
    from emu_gen.media.story import StoryFolder

log = logging.getLogger("emu_gen")

STORY_LIMIT = 1024 * files.MIB  # a story file holds whole pictures

_Rendered: TypeAlias = "tuple[TextSegment | Image | bytes, Settings | None]"


@dataclass
class _Answer:
    """Pictures are codes, or the content of their files. Their pixels may not all fit in memory."""

    parts: Sequence[TextSegment | ImageSegment | bytes]
    prompt: str = ""
    references: Sequence[bytes] = ()
    ended: str = "end_of_file"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=f"a .pb story file, {streams.STREAM_HELP}")
    parser.add_argument(
        "-o",
        "--output",
        metavar="OUT",
        help="a picture file, a folder for several, or a .pb (default: a fresh name in outputs/)",
    )
    parser.add_argument(
        "--partial",
        action="store_true",
        default=None,
        help="render the finished rows of an image that is cut off",
    )
    parser.add_argument(
        "--metadata",
        action=argparse.BooleanOptionalAction,
        help="store the codes in a PNG, so that an edit loses nothing (default: on)",
    )
    arguments.add_common_arguments(parser)
    arguments.add_model_arguments(parser, (*streams.SOURCES, "device", "compile", "max_autotune"))


def run(args: argparse.Namespace) -> int:
    from emu_gen.media.metadata import save_picture
    from emu_gen.media.story import StoryFolder
    from emu_gen.media.story_file import write_story

    given = arguments.gather(args)
    options = arguments.model_options(given)
    partial, as_json = (arguments.read(given, name, values.switch) for name in ("partial", "json"))
    metadata = arguments.read(given, "metadata", values.switch, True)
    source = streams.input_path(args.file)
    is_story = source.suffix.lower() == ".pb"
    answer = _read_story(source) if is_story else _read_stream(source, options, partial)
    path, kind = _output(given, source, answer, is_story)
    if kind == "folder":
        folder = StoryFolder(path, answer.prompt, answer.references, live=False)
    else:
        files.check_writable(path)
    written = folder.may_replace() if kind == "folder" else [path]
    files.refuse_overwriting(written, streams.input_files(given, args.config))
    texts = [part for part in answer.parts if isinstance(part, TextSegment)]
    if kind == "picture" and texts:
        log.info("%s also holds text, which `-o FOLDER` keeps.", source)
    elif any(part.text is None for part in texts):
        log.warning("The text is left out: there is no vocabulary. Give --model or --tokenizer.")

    rendered, paths = _render(answer, options, metadata), [path]
    if kind == "picture":
        picture, settings = next(one for one in rendered if not isinstance(one[0], TextSegment))
        assert not isinstance(picture, TextSegment)
        save_picture(_pixels(picture), path, settings)
    elif kind == "story":
        write_story(path, answer.prompt, answer.references, (part for part, _ in rendered))
    else:
        _fill(folder, rendered, answer.ended)
        paths = folder.pictures
    report = _report(answer, path, paths * _count(answer) if kind == "story" else paths)
    print(json_line(report) if as_json else printable(str(path)))
    return 0


def _read_stream(source: Path, options: ModelOptions, partial: bool) -> _Answer:
    from emu_gen.checkpoint.locate import find_vocabulary
    from emu_gen.stream.token_file import LIMIT, read_segments

    data = files.read_bytes(source, LIMIT)
    tokenizer, vocabulary = find_vocabulary(options)
    try:
        answer = _Answer([*read_segments(data, str(source), vocabulary, tokenizer)])
    except InputError:
        if not partial:
            raise
        segments = read_segments(data, str(source), vocabulary, tokenizer, partial=True)
        answer = _Answer([*segments], ended="cut_off")
        log.warning("%s is cut off. Only finished rows are rendered.", source)
    if not _count(answer):
        what = "finished row of an image" if partial else "image"
        raise InputError(f"{source} has no {what}. `emu-gen parse` shows what it holds.")
    return answer


def _read_story(source: Path) -> _Answer:
    from emu_gen.media.pictures import check_picture
    from emu_gen.media.story_file import read_story

    story = read_story(files.read_bytes(source, STORY_LIMIT), str(source))
    for picture in (*story.references, *story.parts):
        try:
            if isinstance(picture, bytes):  # so that a damaged one is found before any is written
                check_picture(picture)
        except InputError as error:
            raise InputError(f"in {source}, ", error.message) from None
    return _Answer(story.parts, story.prompt, story.references)


def _count(answer: _Answer) -> int:
    return sum(not isinstance(part, TextSegment) for part in answer.parts)


def _output(
    given: dict[str, Any], source: Path, answer: _Answer, is_story: bool
) -> tuple[Path, str]:
    """The path, and whether it is a picture, a story or a folder."""
    from emu_gen.media.metadata import format_for

    count = _count(answer)
    if "output" not in given:
        suffix, kind = (".png", "picture") if count == 1 and not is_story else ("", "folder")
        return files.fresh_path(streams.OUTPUTS, source.stem, suffix), kind
    path = arguments.read(given, "output", values.named_path)
    # A name such as `v1.2` is a folder too.
    if not path.suffix.strip(".0123456789") or streams.names_a_folder(given["output"]):
        return path, "folder"
    if path.suffix.lower() == ".pb":
        if is_story:
            raise OptionError("output", f"{source} is a story file already. Give a folder.")
        return path, "story"
    format_for(path)
    if count != 1:
        raise OptionError("output", f"{source} holds {count} pictures. Give a folder.")
    return path, "picture"


def _render(answer: _Answer, options: ModelOptions, metadata: bool) -> Iterator[_Rendered]:
    """Each text that has words and each picture, with the settings to store beside it."""
    from emu_gen.media.settings import Settings

    has_codes, index = any(isinstance(part, ImageSegment) for part in answer.parts), 0
    with streams.loaded_codec(options) if has_codes else nullcontext() as codec:
        for part in answer.parts:
            if isinstance(part, ImageSegment):
                assert codec is not None
                model = {"vq": codec.network.fingerprint}
                settings = Settings({}, model, part.grid, part.codes, index=index)
                yield codec.decode(part), settings if metadata else None
                index += 1
            elif isinstance(part, bytes) or part.text is not None:
                yield part, None


def _pixels(picture: "Image | bytes") -> "Image":
    from emu_gen.media.pictures import open_picture

    return open_picture(picture) if isinstance(picture, bytes) else picture


def _fill(folder: "StoryFolder", rendered: Iterator[_Rendered], ended: str) -> None:
    try:
        for part, settings in rendered:
            if isinstance(part, TextSegment):
                folder.add_text(part.kind, part.text or "")
            else:
                folder.add_picture(_pixels(part), settings)
    except BaseException as error:
        if folder.pictures:
            with suppress(EmuError):  # the cause of the stop is the error to report
                folder.finish("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
        raise
    folder.finish(ended)


def _report(answer: _Answer, output: Path, paths: list[Path]) -> dict[str, Any]:
    images = [part for part in answer.parts if not isinstance(part, TextSegment)]
    texts = [part for part in answer.parts if isinstance(part, TextSegment)]
    return {
        "output": str(output),
        "images": [
            {"path": str(path), "grid": image.grid if isinstance(image, ImageSegment) else None}
            for path, image in zip(paths, images, strict=True)
        ],
        "text": [one.text for one in texts if one.kind == "text" and one.text is not None],
    }
