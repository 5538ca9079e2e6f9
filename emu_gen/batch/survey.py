"""What the checks found about some rows. It loads no torch, so a Ray driver can merge them."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from emu_gen.batch.entries import Faults
from emu_gen.batch.layouts import Item
from emu_gen.batch.rows import Row
from emu_gen.options import ModelOptions
from emu_gen.request import Request


@dataclass
class Survey:
    """It holds a few requests, however many rows there are."""

    faults: Faults
    largest: dict[str, tuple[int, Request]] = field(default_factory=dict)  # by what is measured
    sides: dict[int, Row] = field(default_factory=dict)  # the first row of each DPG-Bench size

    def note(self, measure: str, amount: int, request: Request) -> None:
        if amount > self.largest.get(measure, (0,))[0]:
            self.largest[measure] = amount, request

    def merge(self, other: "Survey") -> None:
        self.faults.merge(other.faults)
        self.sides = other.sides | self.sides
        for measure, (amount, request) in other.largest.items():
            self.note(measure, amount, request)

    def conclude(self) -> list[Request]:
        """The requests that the memory must suffice for. Raises all faults as one."""
        for side, row in list(self.sides.items())[1:]:
            cause = f"DPG-Bench scores one resolution: this is {side}, and others are"
            self.faults.add(row.place, f"{cause} {next(iter(self.sides))}")
        if self.faults:
            raise self.faults.error()
        return list(dict.fromkeys(request for _, request in self.largest.values()))


def first_requests(items: Iterable[Item], options: ModelOptions) -> list[Request]:
    """Those of the first pass, which size the cache."""
    requests = (request for item in items for request in item.requests)
    return list(itertools.islice(requests, options.batch_size or 8))
