"""Which output files each row gives, in the plain layout and in the benchmarks' layouts."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from emu_gen.batch.rows import PromptRow, RowOptions
from emu_gen.defaults import overlay
from emu_gen.errors import OptionError
from emu_gen.io.windows import portable_name
from emu_gen.request import Request
from emu_gen.tables.rows import RowErrors
from emu_gen.tasks import INTERLEAVED, SINGLE_IMAGE

LAYOUTS = ("plain", "geneval", "dpg")
MANIFEST, SHEET, REPLACED, FAILED = "manifest.json", "index.html", "replaced", "failed"
BENCHMARK_SAMPLES = 4
_MAX_NAME_BYTES = 240  # disks allow 255, and a record's name is a little longer


@dataclass(frozen=True)
class BatchItem:
    """One output file or story folder: the unit that is made, recorded and resumed."""

    row: PromptRow
    sample: int
    name: str  # its path in the output folder
    seed: int  # the batch's
    parts: int = 1  # requests: 4 for a DPG-Bench grid

    @property
    def requests(self) -> list[Request]:
        return [self.row.sample(self.sample + part, self.seed) for part in range(self.parts)]

    @property
    def first_seed(self) -> int:
        return self.row.seed(self.sample, self.seed)

    @property
    def digest(self) -> str:
        seed = str(self.first_seed).encode()
        return hashlib.sha256(self.row.digest + seed).hexdigest()[:32]

    def matches(self, record: Mapping[str, Any]) -> bool:
        """Whether the record is of this very item, and has a result's score if one is asked for."""
        lacks_score = record.get("status") == "done" and "logprob" not in record
        wants_score = self.row.request.logprobs
        return record.get("digest") == self.digest and not (wants_score and lacks_score)


class Companion(NamedTuple):
    """A file that a benchmark's scorer needs beside an item."""

    name: str  # its path in the output folder
    content: bytes


@dataclass(frozen=True)
class OutputLayout:
    name: str = "plain"
    format: str = "png"
    portable: bool = True  # Names suit Windows on every system, so that a folder can move there.

    def __post_init__(self) -> None:
        if self.is_scored and self.format != "png":
            raise OptionError("format", f"the {self.name} scorer reads PNG")

    @property
    def is_scored(self) -> bool:
        """A benchmark's scorer reads every picture it finds, so none may be left from old rows."""
        return self.name != "plain"

    def home(self, output: Path) -> Path:
        """The folder of the manifest and records. DPG-Bench's scorer opens all files in its own."""
        if self.name != "dpg":
            return output
        output = output.resolve() if output.name in ("", "..") else output
        return output.with_name(f"{output.name}.batch")

    def row_options(self, given: RowOptions) -> RowOptions:
        """`given`, with the benchmark's defaults."""
        if self.is_scored and given.axes:
            raise OptionError("vary", f"the {self.name} scorer takes one setting for each folder")
        if self.name == "dpg":
            if given.count not in (None, BENCHMARK_SAMPLES):
                raise OptionError("n", "a DPG-Bench grid has 4 pictures. Leave the option out.")
            if "size" not in given.defaults:
                given = replace(given, defaults=overlay({"aspect": 1.0}, given.defaults))
        count = given.count or (BENCHMARK_SAMPLES if self.is_scored else 1)
        return replace(given, count=count, verbatim=self.name == "geneval")

    def items(self, rows: Iterable[PromptRow], seed: int) -> Iterator[BatchItem]:
        safe = portable_name if self.portable else str
        for row in rows:
            stem = row.stem
            if self.name == "dpg":
                yield BatchItem(row, 0, safe(f"{stem}.png"), seed, BENCHMARK_SAMPLES)
                continue
            task = row.request.task
            suffix = "" if task in INTERLEAVED else ".txt" if task == "ask" else f".{self.format}"
            for sample in range(row.count):
                if self.name == "geneval":
                    name = f"{row.index:05d}/samples/{sample:04d}.png"
                else:  # the first has no number, so that raising -n later renames nothing
                    name = f"{stem}_{sample}{suffix}" if sample else f"{stem}{suffix}"
                yield BatchItem(row, sample, safe(name), seed)

    def companion(self, item: BatchItem) -> Companion | None:
        if self.name != "geneval":
            return None
        return Companion(f"{item.row.index:05d}/metadata.jsonl", f"{item.row.text}\n".encode())

    def check(self, rows: list[PromptRow], errors: RowErrors) -> None:
        for row in rows if self.is_scored else ():
            if row.request.task not in SINGLE_IMAGE:
                errors.add(row.location, f"the {self.name} layout takes the tasks t2i and x2i only")
            if self.name == "dpg" and row.count != BENCHMARK_SAMPLES:
                _add(errors, row, "n", "a DPG-Bench grid has 4 pictures")
            if self.name == "dpg" and "." in (row.id or ""):
                _add(errors, row, "id", "the DPG-Bench scorer cuts a name at its first dot")
        if any(row.id or row.varied for row in rows):
            taken = {MANIFEST, SHEET, REPLACED, FAILED}
            for item in self.items(rows, 0):
                if (name := item.name.casefold()) in taken:  # some disks ignore case
                    _add(errors, item.row, "id", f"the name {item.name} is taken. Use another.")
                elif len(item.name.encode()) > _MAX_NAME_BYTES:
                    errors.add(item.row.location, "the id and --vary make too long a file name")
                taken.add(name)


def _add(errors: RowErrors, row: PromptRow, option: str, cause: str) -> None:
    errors.add(row.location, f"{row.columns.get(option, option)}: {cause}")
