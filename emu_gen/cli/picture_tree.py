"""The pictures that `encode` is given, through folders at any depth."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from emu_gen.checkpoint.source import some
from emu_gen.errors import InputError
from emu_gen.io import files
from emu_gen.tables.paths import is_picture

log = logging.getLogger("emu_gen")

_EXPECTED = (".txt", ".caption", ".json")  # captions, and the token files of an earlier run

Fail: TypeAlias = Callable[[Path, InputError], None]


class TreePicture(NamedTuple):
    path: Path
    name: str  # below the folder that was given, as in `cats/1.jpg`


def find_pictures(named: Sequence[Path], fail: Fail) -> list[TreePicture]:
    """Opens none of them. A folder inside that cannot be read is handed to `fail`."""
    found, others = [], Counter[str]()
    for root in named:
        if not os.path.isdir(root):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            found.append(TreePicture(root, root.name))
            continue
        before = len(found)
        for path in _files_below(root, (root.resolve(),), fail):
            if is_picture(path.name) and not files.is_device(path):  # A pipe might never end.
                found.append(TreePicture(path, path.relative_to(root).as_posix()))
            elif (suffix := path.suffix.lower()) not in _EXPECTED:
                others[suffix or "without an ending"] += 1
        if len(found) == before:
            raise InputError(f"{root} has no pictures, at any depth.")
    if others:
        kinds = [f"{count:,} {suffix}" for suffix, count in others.most_common()]
        log.info("Files that are left out: %s.", some(kinds, 8))
    return found


def _files_below(folder: Path, entered: tuple[Path, ...], fail: Fail) -> Iterator[Path]:
    """Follows links, except those that lead back to or above a folder that it has `entered`."""
    for path in files.list_folder(folder):
        if not os.path.isdir(path):  # noqa: PTH112
            yield path
            continue
        real = path.resolve()
        if not any(one.is_relative_to(real) for one in entered):
            try:
                yield from _files_below(path, (*entered, real), fail)
            except InputError as error:
                fail(path, error)
