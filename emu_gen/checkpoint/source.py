"""A folder of model files, on disk or on the hub. Loads no torch."""

import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from emu_gen.errors import CheckpointError, EmuError, InputError
from emu_gen.messages import Message

LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "a Git LFS pointer, not the file. Run `git lfs pull`."
_JSON_LIMIT = 64 * 2**20


class CheckpointProblems(CheckpointError):
    """All that is wrong. Each argument is one problem."""

    @property
    def problems(self) -> list[Message]:
        return [Message(problem) for problem in dict.fromkeys(self.args)]

    @property
    def message(self) -> Message:
        count = len(self.problems)
        return Message.joined("\n- ", [*[f"{count} problems:"] * (count > 1), *self.problems])


def problems_of(error: EmuError) -> list[Message]:
    return error.problems if isinstance(error, CheckpointProblems) else [error.message]


class ModelSource:
    """A folder on disk. `hub.HubSource` does the same for files that are still to be fetched."""

    def __init__(self, folder: Path, name: str | None = None) -> None:
        self.folder = folder
        self.name = name or folder.resolve().name  # never a local path, since pictures record it
        self.download_folder = folder  # where `fetch` would write

    def where(self, file: str = "") -> str:
        """How messages name the folder, or a file in it."""
        return str(self.folder / file)

    def is_same(self, other: "ModelSource") -> bool:
        """The same folder by any path, or the same repository at any commit."""
        return self.where() == other.where() or self.folder.resolve() == other.folder.resolve()

    @cached_property
    def files(self) -> list[str]:
        with self._reading(""):
            return sorted(path.name for path in self.folder.iterdir() if path.is_file())

    def size(self, file: str) -> int:
        with self._reading(file):
            return (self.folder / file).stat().st_size

    def inner(self, name: str) -> "ModelSource | None":
        return ModelSource(self.folder / name) if (self.folder / name).is_dir() else None

    def absent(self, files: Collection[str]) -> dict[str, int]:
        """The size of each of `files` that has to be downloaded."""
        return {}

    def fetch(self, files: Collection[str]) -> Path:
        """The folder on disk, once it holds `files`."""
        return self.folder

    def remedy(self) -> str:
        """What to do about a file that is missing."""
        return "Download it again."

    def read_start(self, file: str, count: int) -> bytes:
        with self._reading(file), (self.folder / file).open("rb") as stream:
            return stream.read(count)

    def read_whole(self, file: str) -> bytearray:
        """Through one handle, so a file that is being replaced is read as either old or new."""
        path = self.fetch([file]) / file
        with self._reading(file), path.open("rb") as stream:
            data = bytearray(os.fstat(stream.fileno()).st_size)
            del data[stream.readinto(data) :]
        return data

    @contextmanager
    def _reading(self, file: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"{self.where(file)} cannot be read: {error.strerror}") from error

    def read_json(self, file: str) -> dict[str, Any]:
        if (size := self.size(file)) > _JSON_LIMIT:
            raise CheckpointError(f"{self.where(file)} is too large for a config file")
        self.fetch([file])
        content = self.read_start(file, size)
        if content.startswith(LFS_POINTER):
            raise CheckpointError(f"{self.where(file)} is {LFS_ADVICE}")
        try:
            value = json.loads(content)  # given bytes, it detects UTF-16 and a byte-order mark
        except (ValueError, RecursionError) as error:
            raise CheckpointError(
                f"{self.where(file)} is not valid JSON ({error}). Mend it, or download it again."
            ) from None
        if not isinstance(value, dict):
            raise CheckpointError(f"{self.where(file)} holds no JSON object. Download it again.")
        return value


class MemorySource(ModelSource):
    """Files that are in memory."""

    def __init__(self, name: str, contents: Mapping[str, bytearray]) -> None:
        super().__init__(Path(os.devnull), name)
        self._contents, self.files = contents, sorted(contents)

    def where(self, file: str = "") -> str:
        return f"the {self.name}"

    def size(self, file: str) -> int:
        return len(self._contents[file])

    def read_start(self, file: str, count: int) -> bytes:
        return bytes(self._contents[file][:count])

    def read_whole(self, file: str) -> bytearray:
        return self._contents[file]


def check_version(where: str, version: object, newest: int) -> None:
    """Refuses a `format_version` that is malformed, or newer than this release reads."""
    if type(version) is not int or version < 1:
        raise CheckpointError(f"{where}: format_version must be 1 or more, not {version!r}")
    if version > newest:
        raise CheckpointError(
            f"{where} has the newer format version {version}, and this emu-gen reads up to "
            f"{newest}. Upgrade emu-gen."
        )


def nearest_existing(path: Path) -> Path:
    """The path itself, or else the folder on whose disk it would be made."""
    for one in (path, *path.absolute().parents):
        if one.exists():
            return one
    raise InputError(f"cannot write {path}: there is no such drive. Choose another path.")


def some(names: Sequence[str], limit: int = 3) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def size_text(size: float) -> str:
    """A number of bytes in GiB or MiB."""
    if size >= 2**30:
        return f"{size / 2**30:.1f} GiB"
    return f"{size / 2**20:.1f} MiB" if size >= 2**17 else f"{size:,.0f} bytes"
