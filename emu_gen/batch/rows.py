"""A batch's rows, and the command's options that apply to all of them."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from emu_gen.batch import names
from emu_gen.batch.adapters import VariedAdapter
from emu_gen.batch.columns import ColumnOptions
from emu_gen.batch.sweeps import Axis, Combination
from emu_gen.errors import InputError
from emu_gen.io import files, values
from emu_gen.io.declarations import checked_options
from emu_gen.request import SEEDS, Request
from emu_gen.tables.rows import Location

# Each sample has its own seed, the window is a speed setting, and the others change no pixel.
NOT_IN_DIGEST = ("seed", "window", "logprobs", "embed_references")
MAX_OUTPUTS = 1_000_000
read_count = values.whole(1, 10_000)


class FileContent(bytes):
    filename: str  # Notes name a picture by it. It has no folder, since the manifest keeps them.

    @property
    def hash(self) -> str:
        return hashlib.sha256(self).hexdigest()


def read_content(path: Path) -> FileContent:
    content = FileContent(files.read_bytes(path, 2048 * files.MIB))
    content.filename = path.name
    return content


@dataclass(frozen=True, slots=True)
class PromptRow:
    """A row of the prompt file. With `--vary` there is one for each of its combinations."""

    index: int
    location: Location
    request: Request  # with a seed only if the row names one
    offset: int  # added to the batch's seed if the row names none
    count: int
    id: str | None
    digest: bytes  # of everything that affects its pictures, except the seed
    hashes: tuple[str, ...]  # one for each of `files`
    columns: Mapping[str, str]  # for each option that the row sets, its column's name in the file
    data: dict[str, Any] | None  # the columns that are no options
    text: str | None  # the row as one line of JSON, where the layout needs it
    varied: Combination
    adapter: VariedAdapter | None

    @property
    def stem(self) -> str:
        """Its files' name. A sweep's values are spelled out, so adding one renames nothing."""
        labels = (names.label(option, value) for option, value in self.varied)
        return "_".join([self.id or f"{self.index:05d}", *labels])

    @property
    def files(self) -> list[Path]:
        """The references and the mask."""
        return [Path(str(one)) for one in (*self.request.images, self.request.mask) if one]

    @property
    def references(self) -> tuple[str, ...]:
        """The references' hashes."""
        return self.hashes[: len(self.request.images)]

    def with_contents(self, request: Request) -> Request:
        """One of this row's requests, with the bytes of its files in place of their paths.

        They are the bytes that the digest covers, whatever happens to the files from now on.
        """
        contents = []
        for path, expected in zip(self.files, self.hashes, strict=True):
            contents.append(content := read_content(path))
            if content.hash != expected:
                raise InputError(f"{path.name} has changed since this run began")
        mask = None if request.mask is None else contents.pop()
        return replace(request, images=tuple(contents), mask=mask)

    def seed(self, sample: int, batch_seed: int) -> int:
        own = self.request.seed
        return ((batch_seed + self.offset if own is None else own) + sample) % SEEDS

    def sample(self, number: int, batch_seed: int) -> Request:
        return replace(self.request, seed=self.seed(number, batch_seed))


@dataclass(frozen=True)
class RowOptions:
    defaults: Mapping[str, Any]  # the request options that were given as flags, without the seed
    count: int | None = None
    columns: ColumnOptions = field(default_factory=ColumnOptions)
    axes: tuple[Axis, ...] = ()
    verbatim: bool = False  # keeps every unknown column, and each row's own text
    encoding: str | None = None

    def __post_init__(self) -> None:
        """Checks the flags now, so that a bad one is not reported for every row."""
        checked_options(Request, self.defaults)

    @property
    def has_prompt(self) -> bool:
        """Whether the command gives a prompt, so that a row needs none."""
        return "prompt" in self.defaults or any(axis.option == "prompt" for axis in self.axes)
