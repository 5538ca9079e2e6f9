"""Reading files as people save them, and writing files whole or not at all."""

import contextlib
import errno
import fnmatch
import hashlib
import itertools
import os
import re
import secrets
import shutil
import time
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from emu_gen.errors import EmuError, InputError
from emu_gen.io import windows
from emu_gen.io.text import decode_text

MIB = 1024 * 1024
TEXT_LIMIT = 64 * MIB
PARTIAL_FILES = ".emu-gen-*.part"  # what `kill -9` can leave behind during a write
# `read_bytes` and `file_id` take this for standard input. No file on Windows can have that name.
STANDARD_INPUT = Path("<stdin>" if windows.IS_WINDOWS else "/dev/stdin")

_STEM_BYTES, _NAME_BYTES = 60, 255
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")  # hidden on the systems that write them


def write_whole(path: Path, data: bytes) -> None:
    """A reader sees the old content or the new, never a part. Parent folders are created."""
    with writing(path):
        if is_device(path):
            path.write_bytes(data)
            return
        with _partial_file(path) as (partial, target):
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            with contextlib.suppress(OSError):  # a new file, or a disk without permissions
                shutil.copymode(target, partial)
            rename(partial, target)


def rename(source: Path, target: Path) -> None:
    """Replaces a file at `target`."""
    windows.when_free(lambda: source.replace(target))


def check_writable(path: Path, *, create: bool = False) -> None:
    """Raises now what `write_whole` would raise later. With `create` it makes the parent folders.

    Otherwise it creates nothing, because the command may still be refused.
    """
    with writing(path):
        while not create and not os.path.lexists(path.parent):
            if len(os.fsencode(path.name)) > _NAME_BYTES:
                raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
            if path == path.parent:
                raise OSError(errno.ENODEV, "there is no such drive")
            path = path.parent  # test the first missing folder as if it were a file
        if not is_device(path):
            with _partial_file(path) as (_, target):
                if windows.IS_WINDOWS and target.exists():
                    rename(target, target)  # fails if a viewer holds it open


def refuse_overwriting(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raises if a command would write over a file that it reads, under any name or link."""
    read = {found: path for path in inputs if (found := file_id(path)) and path.is_file()}
    for output in outputs:
        if source := read.get(file_id(output) or (0, 0)):
            which = "an input" if source == output else f"the input {source}"
            raise InputError(
                f"{output} is {which}, and would be overwritten. Choose another output."
            )


def file_id(path: Path) -> tuple[int, int] | None:
    """The same for every name and link of a file or a folder. None if there is none."""
    with contextlib.suppress(OSError, ValueError):
        status = os.fstat(0) if path == STANDARD_INPUT else path.stat()
        return status.st_dev, status.st_ino
    return None


def is_device(path: Path) -> bool:
    """Whether it is a file such as /dev/null or a pipe, which a rename would destroy."""
    return os.path.exists(path) and not path.is_file() and not path.is_dir()  # noqa: PTH110


@contextlib.contextmanager
def _partial_file(path: Path) -> Iterator[tuple[Path, Path]]:
    """Yields an empty temporary file, and the real path that it is to be renamed to."""
    target = Path(os.path.realpath(path))  # write through a symlink, and do not replace it
    target.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        target.stat()  # fails on a name that is too long, and on a loop of links
        if target.is_dir():
            raise OSError(errno.EISDIR, "it is a folder")
        if not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, "it is read-only")
    # tempfile is not used, because only the owner can read its files.
    partial = target.with_name(PARTIAL_FILES.replace("*", secrets.token_hex(8)))
    windows.check_path(partial)
    try:
        partial.touch(exist_ok=False)
        yield partial, target
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an OSError into our own error, which names the path and the cause."""
    if "\0" in str(path):
        raise InputError(f"cannot write {str(path)!r}: a path cannot hold a NUL")
    try:
        windows.check_path(path)
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise EmuError(f"cannot write {path}: the disk is full. Free some space.") from error
        raise InputError(f"cannot write {path}: {_cause(error)}. Choose another path.") from error


def _cause(error: OSError) -> str:
    if error.errno in (errno.ENOTDIR, errno.EEXIST):  # the second comes from making a folder
        return "a part of the path is a file, not a folder"
    cause = error.strerror or str(error)
    return cause[:1].lower() + cause[1:]


def fresh_path(folder: Path, text: str, suffix: str) -> Path:
    """An unused name such as `a-red-fox-20260314-091502-3fa9c1.png`. Nothing is created.

    The random part stops two processes from choosing the same name.
    """
    stem = f"{_slug(text)}-{time.strftime('%Y%m%d-%H%M%S')}".lstrip("-")
    while os.path.lexists(path := folder / f"{stem}-{secrets.token_hex(3)}{suffix}"):
        pass
    return path


def _slug(text: str) -> str:
    """Letters, digits and their marks, in any script: the vowels of Hindi and Thai are marks."""
    letters = unicodedata.normalize("NFKC", text[:1000]).lower().replace("\ufe0f", "")
    runs = itertools.groupby(letters, lambda letter: unicodedata.category(letter)[0] in "LNM")
    slug = "-".join("".join(run) for is_word, run in runs if is_word)
    short = slug.encode()[:_STEM_BYTES].decode(errors="ignore")
    whole_words = short.rpartition("-")[0]
    return whole_words if short != slug and len(whole_words) > len(short) // 2 else short.strip("-")


def read_bytes(path: Path, limit: int = TEXT_LIMIT) -> bytes:
    """Reads in blocks, so that the limit also holds for a pipe, whose size is unknown."""
    too_large = InputError(f"{path} is larger than the limit of {limit / MIB:.4g} MiB")
    try:
        with _open(path) as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise too_large
            blocks, size = [], 0
            while block := file.read(MIB):
                blocks.append(block)
                if (size := size + len(block)) > limit:
                    raise too_large
            return b"".join(blocks)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file. Check the path.") from None
    except OSError as error:
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            raise InputError(f"{path} is a folder. Give a file.") from None
        raise InputError(f"cannot read {path}: {_cause(error)}") from error
    except ValueError:  # a NUL in the name
        raise InputError(f"{str(path)!r} is no valid path") from None


def _open(path: Path) -> BinaryIO:
    if path == STANDARD_INPUT:
        return open(0, "rb", closefd=False)
    windows.check_path(path)
    return path.open("rb")


def read_text(path: Path, limit: int = TEXT_LIMIT, encoding: str | None = None) -> str:
    return decode_text(read_bytes(path, limit), str(path), encoding)


def digest(path: Path) -> str:
    """The SHA-256 of a file of any size."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {_cause(error)}") from error


def list_folder(folder: Path) -> list[Path]:
    """Its entries that are not hidden, with 2 before 10, in the same order on every machine."""
    try:
        found = [path for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError as error:
        raise InputError(f"cannot read {folder}: {_cause(error)}") from None
    shown = (path for path in found if path.name.lower() not in _SYSTEM_FILES)
    return sorted(shown, key=_counting_order)


def expand(path: Path) -> list[Path]:
    """The entries that `*` and `?` in its name match. Windows' shells leave that to the program."""
    if not windows.IS_WINDOWS or not {"*", "?"} & set(path.name):
        return [path]
    pattern = path.name.replace("[", "[[]")
    found = [one for one in list_folder(path.parent) if fnmatch.fnmatch(one.name, pattern)]
    if not found:
        raise InputError(f"no file matches {path}. Check the path.")
    return found


def _counting_order(path: Path) -> tuple[list[str], str]:
    parts = re.split(r"([0-9]+)", path.stem)
    return [part.zfill(30) if at % 2 else part for at, part in enumerate(parts)], path.name
