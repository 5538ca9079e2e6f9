"""Which files a row gives. An item is one such file or folder: the unit that is made or missing."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from emu_gen.batch.entries import Faults, where
from emu_gen.batch.rows import Reading, Row
from emu_gen.errors import OptionError
from emu_gen.request import Request, overlay
from emu_gen.tasks import INTERLEAVED, SINGLE_IMAGE

LAYOUTS = ("plain", "geneval", "dpg")
MANIFEST, SHEET, REPLACED, FAILED = "manifest.json", "index.html", "replaced", "failed"
BENCHMARK_SAMPLES = 4


@dataclass(frozen=True)
class Item:
    row: Row
    sample: int
    name: str  # its path in the output folder
    seed: int  # the batch's
    parts: int = 1  # the pictures of a grid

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

    @property
    def label(self) -> str:
        return f"{self.name} ({where(self.row.place)})"


@dataclass(frozen=True)
class Layout:
    name: str = "plain"
    format: str = "png"

    def __post_init__(self) -> None:
        if self.is_scored and self.format != "png":
            raise OptionError("format", f"the {self.name} scorer reads PNG")

    @property
    def is_scored(self) -> bool:
        """A scorer takes every picture that it finds, so none may be left from other rows."""
        return self.name != "plain"

    def home(self, output: Path) -> Path:
        """Where all but the pictures goes. DPG-Bench's scorer opens every file in its folder."""
        if self.name != "dpg":
            return output
        output = output.resolve() if output.name in ("", "..") else output
        return output.with_name(f"{output.name}.batch")

    def reading(self, defaults: dict[str, Any], count: int | None, keep: Iterable[str]) -> Reading:
        if self.name == "dpg":
            if count not in (None, BENCHMARK_SAMPLES):
                raise OptionError("n", "a DPG-Bench grid has 4 pictures. Leave the option out.")
            defaults = defaults if "size" in defaults else overlay({"aspect": 1.0}, defaults)
        count = count or (BENCHMARK_SAMPLES if self.is_scored else 1)
        return Reading(defaults, count, tuple(keep), verbatim=self.name == "geneval")

    def items(self, rows: Iterable[Row], seed: int) -> Iterator[Item]:
        for row in rows:
            stem = row.id or f"{row.index:05d}"
            if self.name == "dpg":
                yield Item(row, 0, f"{stem}.png", seed, BENCHMARK_SAMPLES)
                continue
            task = row.request.task
            suffix = "" if task in INTERLEAVED else ".txt" if task == "ask" else f".{self.format}"
            for sample in range(row.count):
                if self.name == "geneval":
                    name = f"{row.index:05d}/samples/{sample:04d}.png"
                else:  # the first has no number, so that raising -n later renames nothing
                    name = f"{stem}_{sample}{suffix}" if sample else f"{stem}{suffix}"
                yield Item(row, sample, name, seed)

    def companion(self, item: Item) -> tuple[str, bytes] | None:
        """A file that the scorer needs beside the item."""
        if self.name != "geneval":
            return None
        return f"{item.row.index:05d}/metadata.jsonl", f"{item.row.text}\n".encode()

    def check(self, rows: list[Row], faults: Faults) -> None:
        for row in rows if self.is_scored else ():
            if row.request.task not in SINGLE_IMAGE:
                faults.add(row.place, f"the {self.name} layout takes the tasks t2i and x2i only")
            if self.name == "dpg" and row.count != BENCHMARK_SAMPLES:
                faults.add(row.place, "n: a DPG-Bench grid has 4 pictures")
            if self.name == "dpg" and "." in (row.id or ""):
                faults.add(row.place, "id: the DPG-Bench scorer cuts a name at its first dot")
        if any(row.id for row in rows):
            taken = {MANIFEST, SHEET, REPLACED, FAILED}
            for item in self.items(rows, 0):
                if (name := item.name.casefold()) in taken:  # some disks ignore case
                    faults.add(item.row.place, f"id: the name {item.name} is taken. Use another.")
                taken.add(name)
