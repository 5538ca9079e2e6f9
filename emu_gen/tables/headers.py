"""Finds the header among a table's first lines, and names the cells under it."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from emu_gen.errors import InputError
from emu_gen.tables.rows import RawRow, RowErrors, Schema

log = logging.getLogger("emu_gen")

TITLE_LINES = 50


@dataclass(frozen=True)
class TableHeader:
    index: int  # of its line
    delimiter: str  # empty in a workbook
    names: list[str]


def best_header(candidates: Iterable[TableHeader], schema: Schema) -> TableHeader | None:
    """The one with the most known columns."""
    scored = []
    for header in candidates:
        known = [meaning for name in header.names for meaning in schema.meanings(name)]
        if schema.main in known or (known and schema.main_is_optional):
            is_exact = schema.main in map(str.lower, header.names)
            scored.append(((len(known), is_exact, -header.index, len(header.names)), header))
    return max(scored, key=lambda pair: pair[0])[1] if scored else None


def no_header(source: object, first_cells: list[str], schema: Schema) -> InputError:
    return InputError(
        f"{source} has no column named {schema.main_column or schema.main}: it begins with "
        f"{', '.join(first_cells)[:100]!r}. {schema.advice(first_cells)}"
    )


def rows_under(
    header: TableHeader, records: Iterable[tuple[int, list[str]]], errors: RowErrors
) -> Iterator[RawRow]:
    """`records` are each row's line number and cells."""
    names = header.names
    named = [name for name in names if name]
    for name in sorted(name for name, count in Counter(named).items() if count > 1):
        errors.add(header.index + 1, f"the column {name!r} is given twice")
    quoting = f", or put text that holds {header.delimiter!r} in double quotes"
    remedy = f"Name its column{quoting if header.delimiter else ''}."
    numbered = False
    for line, cells in records:
        if not any(cells) or [cell for cell in cells if cell] == named:  # files joined with `cat`
            continue
        if not names[0] and cells[0].isdecimal():  # the index that pandas and R write
            cells[0], numbered = "", True
        if any(cell and (at >= len(names) or not names[at]) for at, cell in enumerate(cells)):
            errors.add(line, f"a value is under no column name. {remedy}")
        else:
            pairs = zip(names, cells, strict=False)
            yield RawRow(line, {name: cell for name, cell in pairs if cell})
    if numbered:
        log.info("%s: the first column has no name, and is taken as row numbers.", errors.source)
