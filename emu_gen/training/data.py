"""Finds the examples in a folder: captioned pictures, metadata tables and stories."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from emu_gen.checkpoint.source import some
from emu_gen.errors import InputError
from emu_gen.io import files
from emu_gen.media.story import SEGMENTS
from emu_gen.messages import as_flag
from emu_gen.tables.paths import is_picture
from emu_gen.training.examples import Example, PictureFile
from emu_gen.training.metadata import read_metadata
from emu_gen.training.stories import read_story_file, read_story_folder

log = logging.getLogger("emu_gen")

STATE_FOLDER = ".emu-gen-train"  # marks the output of a run, whose pictures are no examples
_TABLES = (".jsonl", ".json", ".csv", ".tsv")
_CAPTIONS = (".txt", ".caption")
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")
_HELD_OUT_SPLITS = ("validation", "valid", "val", "test")


@dataclass(frozen=True)
class DataSource:
    path: Path
    prompt: str | None = None  # for pictures that have no caption
    story_task: str = "story"
    columns: Mapping[str, str] = field(default_factory=dict)  # see `metadata.ROLES`
    encoding: str | None = None


def find_examples(source: DataSource) -> tuple[list[Example], list[str]]:
    """The examples, in the same order on every machine, and the faults found. Opens no picture."""
    finder, path = _Finder(source), source.path
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        raise InputError(f"{path}: no such folder. Check the path.")
    if path.is_dir():
        finder.read_folder(path, has_table=False)
    elif path.name == SEGMENTS:
        finder.read_folder(path.parent, has_table=False)
    elif path.suffix.lower() in (*_TABLES, ".pb"):
        finder.read_file(path)
    else:
        raise InputError(f"{path} is no metadata table or story file. Give the folder of pictures.")
    if not finder.examples and not finder.faults:
        raise InputError(
            f"{path} has no examples. It needs pictures with captions in .txt files of the same "
            "name, a metadata.jsonl or metadata.csv, or stories."
        )
    finder.note_unused()
    return finder.examples, finder.faults


class _Finder:
    def __init__(self, source: DataSource) -> None:
        self.examples: list[Example] = []
        self.faults: list[str] = []
        self._source = source
        self._root = source.path if source.path.is_dir() else source.path.parent
        self._unread: set[Path] = set()
        self._visited: set[Path] = set()

    @contextmanager
    def _gathering(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.faults.append(error.message.render(as_flag))
        except OSError as error:
            self.faults.append(f"cannot read {error.filename}: {error.strerror}")

    def _name(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def read_folder(self, folder: Path, has_table: bool) -> None:
        """A metadata table speaks for its folder and for all those inside it."""
        with self._gathering():
            if folder.resolve() in self._visited:  # through a link
                return
            self._visited.add(folder.resolve())
            if (folder / SEGMENTS).is_file():
                task = self._source.story_task
                self.examples.append(read_story_folder(folder, self._name(folder), task))
                return
            paths = [path for path in files.list_folder(folder) if not _is_skipped(path)]
            plain = [path for path in paths if not path.is_dir()]
            tables = [
                p for p in plain if p.stem.lower() == "metadata" and p.suffix.lower() in _TABLES
            ]
            if len(tables) > 1:
                self.faults.append(f"{folder} has {some([p.name for p in tables])}. Keep one.")
            self._unread.update(plain)
            for path in tables[:1] + [path for path in plain if path.suffix.lower() == ".pb"]:
                self.read_file(path)
            if not (has_table := has_table or bool(tables)):
                self._read_captioned(plain)
            for inner in filter(Path.is_dir, paths):
                if folder == self._root and inner.name.lower() in _HELD_OUT_SPLITS:
                    log.warning("%s is left out, since it is a test or validation split.", inner)
                else:
                    self.read_folder(inner, has_table)

    def read_file(self, path: Path) -> None:
        source, name = self._source, self._name(path)
        self._unread.discard(path)
        with self._gathering():
            if path.suffix.lower() == ".pb":
                self.examples.append(read_story_file(path, name, source.story_task))
            else:
                self.examples += read_metadata(
                    path, name, source.prompt, source.columns, source.encoding, self.faults
                )

    def _read_captioned(self, paths: list[Path]) -> None:
        captions: dict[str, list[Path]] = {}
        for path in paths:
            if path.suffix.lower() in _CAPTIONS:
                # Windows hides the `.txt` that its editor adds to `1.txt` or `1.caption`.
                stem = re.sub(r"(\.txt|\.caption)+$", "", _composed(path.name), flags=re.IGNORECASE)
                captions.setdefault(stem, []).append(path)
        for path in paths:
            if is_picture(path.name):
                own = [
                    one
                    for name in (path.stem, path.name)
                    for one in captions.get(_composed(name), ())
                ]
                self._unread.difference_update([path, *own])
                with self._gathering():
                    prompt, answer = self._caption(path, own), (PictureFile(path),)
                    self.examples.append(Example(self._name(path), "t2i", prompt, (), answer))

    def _caption(self, picture: Path, captions: list[Path]) -> str:
        texts = {files.read_text(one, encoding=self._source.encoding).strip() for one in captions}
        if len(texts := texts - {""}) > 1:
            names = " and ".join(one.name for one in captions)
            raise InputError(f"{picture} has two captions, {names}. Keep one.")
        if (text := next(iter(texts), self._source.prompt)) is None:
            name = captions[0].name if captions else f"{picture.stem}.txt"
            raise InputError(f"{picture} has no caption. Write one in {name}, or give --prompt.")
        if text.startswith("{\\rtf"):
            raise InputError(f"{captions[0]} is rich text. Save it as plain text.")
        return text

    def note_unused(self) -> None:
        used = {picture.path for example in self.examples for picture in example.pictures}
        if (unused := sorted(map(self._name, self._unread - used))) and not self.faults:
            log.warning("%s: no example uses %s.", self._root, some(unused))


def _is_skipped(path: Path) -> bool:
    is_output = os.path.isdir(path / STATE_FOLDER)  # noqa: PTH112 (as above)
    return is_output or path.name.lower() in _SYSTEM_FILES


def _composed(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems do not."""
    return unicodedata.normalize("NFC", name)
