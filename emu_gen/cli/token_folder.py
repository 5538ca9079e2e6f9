"""The folder that `encode` fills, with a record of the picture that each file was made from.

The record is one file: a header with the settings, and a line for each token file. A line is
written before its file, so a file that is there is whole and is the one that its last line
describes, wherever a run was killed.
"""

import contextlib
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from emu_gen.checkpoint.source import check_version
from emu_gen.cli.picture_tree import TreePicture
from emu_gen.errors import InputError, OptionError
from emu_gen.io import files
from emu_gen.media.pictures import read_file
from emu_gen.messages import Message, Option
from emu_gen.sizes import Grid

VERSION = 1
STATE_FOLDER = ".emu-gen-encode"


class Encoding(NamedTuple):
    """All that decides a picture's tokens, besides the picture."""

    vq: str  # a digest of the weights. The codec's fingerprint does not cover the encoder
    first_code: int
    area: int
    is_area_given: bool  # Otherwise a picture that stores its codes keeps its grid.

    def difference(self, other: "Encoding") -> Message:
        """What `other` lacks to be the same, as the rest of a sentence."""
        same = Message(". Give the same ", Option("model"), " and ")
        if self.vq != other.vq:
            return Message("another VQ network", same, Option("vq"))
        if self.first_code != other.first_code:
            return Message("another vocabulary", same, Option("tokenizer"))
        if self.is_area_given:
            return Message(Option("area", self.area), ". Give that again")
        return Message("its model's own area", same, "no ", Option("area"))


class Source(NamedTuple):
    """Identifies a picture's file."""

    location: str  # a digest of its path, since the folder may be shared
    stamp: str  # its size and times, which save reading it again
    content: str  # a digest of its bytes


class Record(NamedTuple):
    source: Source
    grid: Grid


class TokenFolder:
    """Nothing is created before `begin`, because the command may still be refused."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: dict[str, Record] = {}  # of the files that are there, by their names
        self._file = path / STATE_FOLDER / "record.jsonl"
        self._lock = FileLock(path / STATE_FOLDER / "lock", timeout=0)
        self._encoding: Encoding | None = None  # of those files

    @contextlib.contextmanager
    def opened(self) -> Iterator["TokenFolder"]:
        try:
            files.check_writable(self._file)
            if self._file.exists():
                self._acquire()
                self._read()
            yield self
        finally:
            self._lock.release(force=True)

    def _acquire(self) -> None:
        with files.writing(self.path):
            try:
                self._lock.acquire()
            except Timeout:
                raise InputError(f"another encode is writing {self.path}. Let it finish.") from None

    def _read(self) -> None:
        lines = iter(files.read_bytes(self._file, 2**40).splitlines())
        try:
            header = json.loads(next(lines, b""))
            check_version(str(self._file), header["format_version"], VERSION)
            self._encoding = Encoding(*(header[key] for key in Encoding._fields))
        except (ValueError, TypeError, KeyError):
            raise InputError(f"{self._file} is damaged. Choose another folder.") from None
        for line in lines:
            with contextlib.suppress(ValueError, TypeError):  # the line that a kill cut off
                name, source, grid = json.loads(line)
                if os.path.lexists(self.path / name):
                    self.records[name] = Record(Source(*source), Grid(*grid))

    def name_files(self, pictures: Sequence[TreePicture]) -> dict[str, Path]:
        """Each picture by its file's name. `a.jpg` gives `a.json`, or `a.jpg.json` beside an
        `a.png`. It keeps the name that it has, when such a neighbour comes or goes."""
        namesakes = defaultdict(set)
        for picture in pictures:
            namesakes[_stem(picture.name).casefold()].add(picture.name)
        named: dict[str, Path] = {}
        for path, below in pictures:
            usual, other = f"{_stem(below)}.json", f"{below}.json"
            if len(namesakes[_stem(below).casefold()]) > 1:
                usual, other = other, usual
            known = self.records.get(other)
            name = other if known and known.source.location == _location(path) else usual
            if name in named:
                raise InputError(
                    f"{named[name]} and {path} would both give {name}. Give a folder that holds "
                    "both, or encode them apart."
                )
            named[name] = path
        return named

    def is_done(self, name: str, picture: Path) -> bool:
        """Raises if the file is not this picture's to replace: a .json beside one is common."""
        if (record := self.records.get(name)) is None or files.is_device(picture):
            self._check_free(name)
            return False
        try:
            if record.source[:2] == (_location(picture), _stamp(picture)):
                return True
            source, _ = read_source(picture)
        except InputError:  # which is reported in the picture's turn
            return False
        if source.content == record.source.content:  # It was copied, moved or touched.
            self.records[name] = record._replace(source=source)
            return True
        if source.location != record.source.location:
            raise OptionError(
                "output",
                f"{self.path / name} was made from another picture than {picture}. Delete it, or "
                "choose another folder.",
            )
        return False

    def _check_free(self, name: str) -> None:
        if os.path.lexists(path := self.path / name):
            raise OptionError("output", f"{path} is there already. Choose another folder.")

    def begin(self, encoding: Encoding, names: Iterable[str]) -> None:
        """Writes the record afresh, and removes what a kill left beside the files to be made."""
        if self.records and self._encoding and self._encoding != encoding:
            cause = self._encoding.difference(encoding)
            raise InputError(f"{self.path} was encoded with ", cause, ", or choose another folder.")
        self._acquire()
        if self._file.exists():
            for folder in {self._file.parent, *((self.path / name).parent for name in names)}:
                for partial in folder.glob(files.PARTIAL_FILES):
                    with contextlib.suppress(OSError):
                        partial.unlink()
        header = {"format": "emu-gen tokens", "format_version": VERSION} | encoding._asdict()
        lines = (_line(name, record) for name, record in self.records.items())
        files.write_whole(self._file, b"".join([json.dumps(header).encode(), *lines]))

    @contextlib.contextmanager
    def adding(self, name: str, record: Record) -> Iterator[Path]:
        """Yields the path to write whole."""
        if self.records.pop(name, None):
            with files.writing(self.path / name):
                (self.path / name).unlink(missing_ok=True)
        self._check_free(name)  # again, for a disk on which A.json and a.json are one file
        with files.writing(self._file), self._file.open("ab") as file:
            file.write(_line(name, record))
            file.flush()
            os.fsync(file.fileno())
        yield self.path / name
        self.records[name] = record


def read_source(path: Path) -> tuple[Source, bytes]:
    """The stamp is taken first, so a picture that changes meanwhile is read again next time."""
    stamp, data = _stamp(path), read_file(path)
    return Source(_location(path), stamp, _digest(data)), data


def _stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _location(path: Path) -> str:
    return _digest(os.fsencode(os.path.abspath(path)))  # noqa: PTH100 (a link may be repointed)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]  # noqa: PTH122 (the name has `/` on every system)


def _line(name: str, record: Record) -> bytes:
    """The break comes first, so that a line that was cut off does not spoil the next."""
    return b"\n" + json.dumps([name, *record]).encode()
