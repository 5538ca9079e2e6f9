"""Where each answer is written. Making a destination checks that it can be written."""

import json
import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL.Image import Image

from emu_gen.cli import arguments
from emu_gen.cli.streams import OUTPUTS, input_files, names_a_folder, output_path
from emu_gen.errors import EmuError, OptionError
from emu_gen.io import files, values
from emu_gen.media.colours import to_srgb
from emu_gen.media.metadata import FORMATS, format_for, lossy_mask_notes, save_picture
from emu_gen.media.settings import Settings
from emu_gen.media.story import StoryFolder, embedded_references
from emu_gen.request import Request
from emu_gen.stream.parser import TextKind, TextSegment
from emu_gen.tasks import INTERLEAVED

log = logging.getLogger("emu_gen")


class Destination:
    """The base class saves nothing but tokens. It serves an answer that is only printed."""

    path: Path | None = None
    tokens_path: Path | None = None

    @property
    def is_saved(self) -> bool:
        return self.path is not None or self.tokens_path is not None

    def may_replace(self) -> list[Path]:
        """The files that the answer may write over, apart from its tokens."""
        return [self.path] if self.path else []

    def add_text(self, kind: TextKind, text: str) -> None:
        pass

    def add_picture(self, image: Image, settings: Settings) -> Path:
        raise NotImplementedError

    def finish(self, ended: str) -> None:
        pass

    def save_tokens(self, tokens: Sequence[int]) -> None:
        """Writes the file of `--save-tokens`, if there is one."""
        if self.tokens_path is not None:
            _write_tokens(self.tokens_path, tokens)

    def rescue_tokens(self, tokens: Sequence[int], unasked: bool) -> Path | None:
        """Saves the tokens of an unfinished answer, and returns where. Raises nothing.

        With `unasked` they are saved even without `--save-tokens`, beside the output. If that disk
        is full, they go to the temporary folder.
        """
        if self.tokens_path is None and not unasked:
            return None
        beside = files.fresh_path(self.path.parent if self.path else OUTPUTS, "tokens", ".json")
        for path in (self.tokens_path or beside, Path(tempfile.gettempdir(), beside.name)):
            try:
                _write_tokens(path, tokens)
            except EmuError as error:
                log.warning(error.message)
            else:
                return path
        return None


def _to_store(settings: Settings, wanted: bool) -> Settings | None:
    if wanted and not settings.request:
        log.warning("The server runs with --no-metadata, so its pictures carry no settings.")
    return settings if wanted and settings.request else None


def _write_tokens(path: Path, tokens: Sequence[int]) -> None:
    files.write_whole(path, json.dumps(list(tokens)).encode())


class _PictureFile(Destination):
    path: Path

    def __init__(self, path: Path, metadata: bool) -> None:
        format_for(path)
        files.check_writable(path)
        self.path, self._metadata = path, metadata

    def add_picture(self, image: Image, settings: Settings) -> Path:
        save_picture(image, self.path, _to_store(settings, self._metadata))
        return self.path


class _TextFile(Destination):
    path: Path

    def __init__(self, path: Path) -> None:
        files.check_writable(path)
        self.path, self._text = path, ""

    def add_text(self, kind: TextKind, text: str) -> None:
        self._text += text if kind == "text" else ""

    def finish(self, ended: str) -> None:
        files.write_whole(self.path, f"{self._text}\n".encode())


class _Story(Destination):
    def __init__(self, path: Path, request: Request, metadata: bool) -> None:
        self.path, self._metadata = path, metadata
        self._folder = StoryFolder.for_request(path, request)

    def may_replace(self) -> list[Path]:
        return [self._folder.folder, *self._folder.may_replace()]

    def add_text(self, kind: TextKind, text: str) -> None:
        self._folder.add_text(kind, text)

    def add_picture(self, image: Image, settings: Settings) -> Path:
        return self._folder.add_picture(image, _to_store(settings, self._metadata))

    def finish(self, ended: str) -> None:
        self._folder.finish(ended)


class _StoryFile(Destination):
    """BAAI's `.pb`, written again after each picture so that an interrupted run keeps them."""

    path: Path

    def __init__(self, path: Path, request: Request) -> None:
        files.check_writable(path)
        self.path, self._request = path, request
        self._parts: list[TextSegment | Image] = []

    def add_text(self, kind: TextKind, text: str) -> None:
        self._parts.append(TextSegment(kind, (), text))

    def add_picture(self, image: Image, settings: Settings) -> Path:
        self._parts.append(to_srgb(image))
        self.finish("")
        return self.path

    def finish(self, ended: str) -> None:
        from emu_gen.media.story_file import write_story

        write_story(
            self.path, self._request.prompt, embedded_references(self._request), self._parts
        )


def destinations(
    requests: Sequence[Request], given: Mapping[str, Any], config: str | None = None
) -> list[Destination]:
    """One for each request. `config` is the file of `--config`."""
    output = arguments.read(given, "output", output_path)
    tokens = arguments.read(given, "save_tokens", output_path)
    metadata = arguments.read(given, "metadata", values.switch, True)
    is_folder = output is not None and names_a_folder(given["output"])
    # The answers of -n share one new name, so that they sort in order.
    stem = files.fresh_path(output or OUTPUTS, requests[0].prompt, "")
    inputs, places = input_files(given, config), []
    for index, request in enumerate(requests):
        number = f"-{index + 1:0{len(str(len(requests)))}d}" if len(requests) > 1 else ""
        place = _destination(request, output, is_folder, stem, number, metadata)
        written = place.may_replace()
        if tokens is not None:
            place.tokens_path = path = _numbered(tokens, number)
            files.check_writable(path)
            if os.path.realpath(path) in map(os.path.realpath, written):
                raise OptionError("save_tokens", "is the same file as the output")
            files.refuse_overwriting([path], inputs)
        # A picture may be edited in place, but only where `-o` names that very file.
        in_place = output and isinstance(place, _PictureFile) and place.path == output
        others = [one for one in inputs if not (in_place and _entry(one) == _entry(output))]
        files.refuse_overwriting(written, others)
        places.append(place)
    return places


def _entry(path: Path) -> Path:
    """The absolute path, without following a link at its end."""
    return Path(os.path.realpath(path.parent), path.name)


def _numbered(path: Path, number: str) -> Path:
    return path.with_name(f"{path.stem}{number}{path.suffix}") if number else path


def _destination(
    request: Request, output: Path | None, is_folder: bool, stem: Path, number: str, metadata: bool
) -> Destination:
    """`stem` begins a default name. `number` is like "-2" with `-n`, and otherwise empty."""
    suffix = "" if output is None or is_folder else output.suffix.lower()

    def fresh(suffix: str) -> Path:
        return stem.with_name(f"{stem.name}{number}-seed{request.seed}{suffix}")

    if output is not None and suffix == ".pb":
        return _StoryFile(_numbered(output, number), request)
    if request.task == "ask":
        if suffix in FORMATS:
            raise OptionError("output", "ask answers in text. Name a text file.")
        return (
            Destination() if output is None else _TextFile(fresh(".txt") if is_folder else output)
        )
    if request.task in INTERLEAVED:
        if suffix in FORMATS:
            raise OptionError("output", f"{request.task} gives text and pictures. Name a folder.")
        return _Story(fresh("") if output is None or number else output, request, metadata)
    if output is not None and suffix and not suffix[1:].isdecimal():  # `v1.2` is a folder
        for note in lossy_mask_notes(format_for(output), str(output)) if request.is_blended else ():
            log.warning(note)
        return _PictureFile(_numbered(output, number), metadata)
    return _PictureFile(fresh(".png"), metadata)
