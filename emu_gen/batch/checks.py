"""Checks every row against the checkpoint, before any weight is read."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from emu_gen.batch.adapters import read_sets
from emu_gen.batch.layouts import BatchItem, OutputLayout
from emu_gen.batch.rows import PromptRow
from emu_gen.errors import InputError
from emu_gen.families.catalog import rarest_task
from emu_gen.options import BATCH_SIZE, ModelOptions
from emu_gen.request import Request
from emu_gen.tables.rows import RowErrors


@dataclass
class CheckedRows:
    """What the checks found. It holds a few requests, however many rows there are."""

    errors: RowErrors
    # The most demanding request by each measure of memory, with its amount.
    largest: dict[str, tuple[int, Request]] = field(default_factory=dict)
    sides: dict[int, PromptRow] = field(default_factory=dict)  # the first row of each DPG size

    def add(self, measure: str, amount: int, request: Request) -> None:
        if amount > self.largest.get(measure, (0,))[0]:
            self.largest[measure] = amount, request

    def merge(self, other: "CheckedRows") -> None:
        self.errors.merge(other.errors)
        self.sides = other.sides | self.sides
        for measure, (amount, request) in other.largest.items():
            self.add(measure, amount, request)

    def largest_requests(self) -> list[Request]:
        """The requests that the memory must suffice for. Raises all the rows' errors as one."""
        for side, row in list(self.sides.items())[1:]:
            cause = f"DPG-Bench scores one resolution: this is {side}, and others are"
            self.errors.add(row.location, f"{cause} {next(iter(self.sides))}")
        if self.errors:
            raise self.errors.combined()
        return list(dict.fromkeys(request for _, request in self.largest.values()))


def check_rows(
    options: ModelOptions, rows: Sequence[PromptRow], layout: OutputLayout, errors: RowErrors
) -> CheckedRows:
    """`errors` holds those found so far. They are reported with the checkpoint's, if it has one."""
    # Imported here because they load torch, which a Ray driver does not need.
    from emu_gen.pipeline.plan import make_plan
    from emu_gen.pipeline.sizing import find_model, size_for

    try:
        model = find_model(options, task=rarest_task(row.request.task for row in rows))
        sets = read_sets(model, (row.adapter for row in rows))
    except InputError as error:
        if errors:
            raise InputError(errors.combined().message, "\nAlso: ", error.message) from None
        raise
    checked, checkpoint = CheckedRows(errors), model.checkpoint
    for row in rows:
        try:
            plan = make_plan(row.request, checkpoint, adapters=sets[row.adapter])
        except InputError as error:
            errors.add(row.location, error, row.columns)
            continue
        for measure, value in size_for(model, [plan.outline]).demand._asdict().items():
            if isinstance(amount := getattr(value, "codes", value), int):
                checked.add(measure, amount, row.request)
        if layout.name == "dpg":
            grid = plan.rules.grid
            if grid is None or grid.rows != grid.columns:
                errors.add(row.location, "DPG-Bench scores square pictures. Give a square size.")
            else:
                checked.sides.setdefault(grid.rows * checkpoint.vq_config.stride, row)
    return checked


def first_requests(items: Iterable[BatchItem], options: ModelOptions) -> list[Request]:
    """The requests of the first pass, which size the cache."""
    requests = (request for item in items for request in item.requests)
    return list(itertools.islice(requests, options.batch_size or BATCH_SIZE))
