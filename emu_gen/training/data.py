"""Finds the examples in a folder: captioned pictures, metadata tables and stories."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from emu_gen.checkpoint.source import some
from emu_gen.errors import InputError
from emu_gen.io import files
from emu_gen.io.text import guess_encodings
from emu_gen.media.story import SEGMENTS
from emu_gen.messages import as_flag
from emu_gen.tables import TEXT_SUFFIXES, WORKBOOK_SUFFIXES, suffix_of
from emu_gen.tables.paths import is_picture
from emu_gen.training.captioned import CaptionedPictures, is_caption
from emu_gen.training.examples import DataSource, Example, is_test_split
from emu_gen.training.metadata import read_metadata
from emu_gen.training.stories import read_story_file, read_story_folder

log = logging.getLogger("emu_gen")

# Each marks a folder that a run has written, whose pictures are no examples.
STATE_FOLDER, SAMPLES_MARK = ".emu-gen-train", ".emu-gen-samples"
_TABLE = re.compile(r"metadata\.(jsonl?|csv|tsv)", re.IGNORECASE)


def find_examples(source: DataSource) -> tuple[list[Example], list[str]]:
    """The examples, in the same order on every machine, and the faults found. Opens no picture."""
    path = source.path.parent if source.path.name == SEGMENTS else source.path
    if not os.path.exists(source.path):  # noqa: PTH110 (Path.exists raises on a long name)
        raise InputError(f"{source.path}: no such folder. Check the path.")
    finder = _Finder(source, path if path.is_dir() else path.parent)
    if path.is_dir():
        finder.list_folder(path, has_table=False)
    elif suffix_of(path) in (*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES, ".pb"):
        finder.origins.append(path)
    else:
        raise InputError(f"{path} is no metadata table or story file. Give the folder of pictures.")
    examples = finder.read()
    if not examples and not finder.faults:
        raise InputError(
            f"{path} has no examples. It needs pictures with captions in .txt files of the same "
            "name, a metadata.jsonl or metadata.csv, or stories."
        )
    return examples, finder.faults


class _Finder:
    """Lists every file before it reads any, since what a file means depends on the others."""

    def __init__(self, source: DataSource, root: Path) -> None:
        self._source, self._root = source, root
        self.origins: list[Path] = []  # stories, tables, and pictures that are under no table
        self.faults: list[str] = []
        self._files: list[Path] = []
        self._test_splits: list[Path] = []
        self._visited: set[Path] = set()

    @contextlib.contextmanager
    def _gathering(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.faults.append(error.message.render(as_flag))
        except OSError as error:
            self.faults.append(f"cannot read {error.filename}: {error.strerror}")

    def _name(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def list_folder(self, folder: Path, has_table: bool) -> None:
        """A metadata table speaks for its folder and for all those inside it."""
        with self._gathering():
            if folder.resolve() in self._visited:  # through a link
                return
            self._visited.add(folder.resolve())
            if (folder / SEGMENTS).is_file():
                self.origins.append(folder / SEGMENTS)
                return
            paths = [path for path in files.list_folder(folder) if not _is_output(path)]
            plain = [path for path in paths if not path.is_dir()]
            tables = [path for path in plain if _TABLE.fullmatch(path.name)]
            if len(tables) > 1:
                self.faults.append(f"{folder} has {some([p.name for p in tables])}. Keep one.")
            self._files += plain
            self.origins += tables[:1] + [path for path in plain if path.suffix.lower() == ".pb"]
            if not (has_table := has_table or bool(tables)):
                self.origins += [path for path in plain if is_picture(path.name)]
            for inner in filter(Path.is_dir, paths):
                if is_test_split(inner.name):
                    self._test_splits.append(inner)
                else:
                    self.list_folder(inner, has_table)

    def read(self) -> list[Example]:
        source = self._source
        pictures = [path for path in self.origins if is_picture(path.name)]
        captioned = CaptionedPictures(self._root, pictures, filter(is_caption, self._files))
        tables = [path for path in self.origins if suffix_of(path) in TEXT_SUFFIXES]
        encodings = self._encodings([*captioned.caption_files, *tables])
        examples = []
        for path in self.origins:
            with self._gathering():
                if path.name == SEGMENTS:
                    name = self._name(path.parent)
                    examples.append(read_story_folder(path.parent, name, source.story_task))
                elif path.suffix.lower() == ".pb":
                    examples.append(read_story_file(path, self._name(path), source.story_task))
                elif is_picture(path.name):
                    examples += captioned.examples_of(path, source, encodings)
                else:
                    name, encoding = self._name(path), encodings.get(path)
                    examples += read_metadata(path, name, source, encoding, self.faults)
        used = {picture.path for example in examples for picture in example.pictures}
        examples = [example for example in examples if not self._uses_test_split(example)]
        if not self.faults:
            self._note_left_out(captioned.masks, {*used, *self.origins, *captioned.caption_files})
        return examples

    def _encodings(self, paths: list[Path]) -> dict[Path, str]:
        if self._source.encoding:
            return dict.fromkeys(paths, self._source.encoding)
        contents = {}
        for path in paths:
            with contextlib.suppress(InputError):  # which its reader reports
                contents[path] = files.read_bytes(path)
        return guess_encodings(contents, str(self._root))

    def _uses_test_split(self, example: Example) -> bool:
        """A table can name pictures in a folder that the listing has passed over."""
        root = Path(os.path.abspath(self._root))  # noqa: PTH100 (`resolve` would follow links)
        for picture in example.pictures:
            folder = Path(os.path.abspath(picture.path.parent))  # noqa: PTH100
            parts = folder.relative_to(root).parts if folder.is_relative_to(root) else ()
            if ends := [at + 1 for at, part in enumerate(parts) if is_test_split(part)]:
                self._test_splits.append(self._root.joinpath(*parts[: ends[0]]))
                return True
        return False

    def _note_left_out(self, masks: set[Path], used: set[Path]) -> None:
        if splits := [self._name(path) for path in dict.fromkeys(self._test_splits)]:
            note = "%s: test and validation splits are left out: %s."
            log.warning(note, self._root, some(splits))
        if masks:
            note = "%s: masks are left out, and the loss covers each whole picture: %s."
            log.warning(note, self._root, some(sorted(map(self._name, masks))))
        if unused := sorted(self._name(path) for path in self._files if path not in used):
            log.warning("%s: no example uses %s.", self._root, some(unused))


def _is_output(path: Path) -> bool:
    return any(os.path.lexists(path / mark) for mark in (STATE_FOLDER, SAMPLES_MARK))
