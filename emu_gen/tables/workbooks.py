"""Excel's `.xlsx`, read as it looks on the screen. Each cell becomes the text of a CSV export."""

import bisect
import datetime
import io
import itertools
import logging
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias, cast
from xml.etree.ElementTree import iterparse

import openpyxl
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.cell_range import CellRange

from emu_gen.errors import InputError
from emu_gen.io import files
from emu_gen.tables.headers import TITLE_LINES, TableHeader, best_header, no_header, rows_under
from emu_gen.tables.rows import RawRow, RowErrors, Schema

log = logging.getLogger("emu_gen")

_MAX_UNPACKED = 256 * files.MIB
_MAX_COLUMNS = 256
_EXCEL_ROWS = 2**20
_BROKEN = "\0"  # stands for a formula with no result, which matters only if it is visible
_Record: TypeAlias = tuple[int, list[str]]  # a row's number, and its cells


@dataclass
class _SheetLayout:
    hidden_rows: set[int] = field(default_factory=set)  # counted from 1
    hidden_columns: set[int] = field(default_factory=set)  # counted from 0
    merged: dict[int, list[CellRange]] = field(default_factory=lambda: defaultdict(list))  # by row


def read_workbook(path: Path, schema: Schema, errors: RowErrors) -> Iterator[RawRow]:
    data = files.read_bytes(path)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            parts = [one for one in archive.infolist() if not one.filename.startswith("xl/media/")]
        if sum(one.file_size for one in parts) > _MAX_UNPACKED:
            limit = _MAX_UNPACKED // files.MIB
            raise InputError(f"{path} unpacks to more than the limit of {limit} MiB. Export a CSV.")
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it skips
            return iter(_read(data, schema, errors))
    except (InputError, MemoryError):
        raise
    except Exception as error:  # openpyxl raises many kinds
        raise InputError(
            f"{path} is damaged, has a password or is no .xlsx file ({error}). Export the table "
            "as CSV."
        ) from None


def _read(data: bytes, schema: Schema, errors: RowErrors) -> list[RawRow]:
    """Reads the first visible sheet that has a header."""
    # One view has each formula's last result, and the other shows which cells are formulas.
    results, formulas = (
        openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=data_only)
        for data_only in (True, False)
    )
    headers, tops = {}, []
    for sheet in results.worksheets:
        top = [[_text(cell.value) for cell in row] for row in _rows(sheet, TITLE_LINES)]
        if header := best_header((TableHeader(at, "", row) for at, row in enumerate(top)), schema):
            headers[sheet.title] = header
        tops += top
    if not headers:
        raise no_header(errors.source, next(filter(any, tops), []), schema)
    titles = [title for title in headers if results[title].sheet_state == "visible"]
    if not titles:
        raise InputError(f"{errors.source}: the sheet {next(iter(headers))!r} is hidden. Show it.")
    title, header = titles[0], headers[titles[0]]
    if len(titles) > 1:
        log.warning("%s has several sheets with a header. Only %r is read.", errors.source, title)
    if header.index:
        log.info("%s: the rows above row %d are taken as a title.", errors.source, header.index + 1)
    layout = _read_layout(results[title])
    records = _records(results[title], formulas[title], header, errors)
    return _visible_rows(_unmerged(records, header, layout, errors), header, layout, schema, errors)


def _rows(sheet: Any, count: int) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs write a wrong one, which would hide rows
    return (row for _, row in zip(range(count), sheet.iter_rows(), strict=False))


def _read_layout(sheet: Any) -> _SheetLayout:
    """openpyxl gives these only with a whole sheet in memory, at 50 times the size of its file."""
    layout, row = _SheetLayout(), 0
    with sheet._get_source() as xml:
        for _, element in iterparse(xml):
            tag, is_hidden = element.tag.rpartition("}")[2], element.get("hidden") in ("1", "true")
            if tag == "row":
                row = int(element.get("r", row + 1))
                layout.hidden_rows.update([row] if is_hidden else [])
                element.clear()
            elif tag == "col" and is_hidden:
                first, last = int(element.attrib["min"]), int(element.attrib["max"])
                layout.hidden_columns.update(range(first - 1, min(last, _MAX_COLUMNS)))
            elif tag == "mergeCell":
                cells = CellRange(element.attrib["ref"])
                layout.merged[cells.min_row].append(cells)
    return layout


def _records(
    results: Any, formulas: Any, header: TableHeader, errors: RowErrors
) -> Iterator[_Record]:
    pairs = zip(_rows(results, _EXCEL_ROWS), _rows(formulas, _EXCEL_ROWS), strict=True)
    for number, (cells, written) in itertools.islice(enumerate(pairs, 1), header.index + 1, None):
        if len(cells) > _MAX_COLUMNS and any(cell.value for cell in cells[_MAX_COLUMNS:]):
            raise InputError(f"{errors.source} has more than the limit of {_MAX_COLUMNS} columns")
        both = zip(cells[:_MAX_COLUMNS], written, strict=False)
        yield number, [_BROKEN if _is_broken(*pair) else _text(pair[0].value) for pair in both]


def _unmerged(
    records: Iterable[_Record], header: TableHeader, layout: _SheetLayout, errors: RowErrors
) -> Iterator[_Record]:
    """Gives a merged cell's value to each of its rows. Rows that have nothing else are dropped."""
    reaching: list[tuple[CellRange, str]] = []  # the merged cells that cover this row
    for number, cells in records:
        reaching = [(merged, value) for merged, value in reaching if merged.max_row >= number]
        for merged in layout.merged.get(number, ()):
            reaching.append((merged, "".join(cells[merged.min_col - 1 : merged.min_col])))
        cells += [""] * (len(header.names) - len(cells))
        for merged, _ in reaching:  # LibreOffice keeps the values that a merged cell covers
            for at in range(merged.min_col - 1, min(merged.max_col, len(cells))):
                cells[at] = ""
        if not any(cells) and not any(one and m.min_row == number for m, one in reaching):
            continue
        for merged, value in reaching:
            names = list(filter(None, header.names[merged.min_col - 1 : merged.max_col]))
            if value and len(names) > 1 and number not in layout.hidden_rows:
                cause = f"one cell is merged across {' and '.join(names)}. Give each its own."
                errors.add(number, cause)
            if value:
                cells[merged.min_col - 1 : merged.min_col] = [value]
        yield number, cells


def _visible_rows(
    records: Iterable[_Record],
    header: TableHeader,
    layout: _SheetLayout,
    schema: Schema,
    errors: RowErrors,
) -> list[RawRow]:
    visible, hidden_rows, hidden_columns = [], [], set()
    for number, cells in records:
        if number in layout.hidden_rows:
            hidden_rows.append(number)
            continue
        for at in layout.hidden_columns.intersection(range(len(cells))):
            hidden_columns.update(header.names[at : at + 1] if cells[at] else [])
            cells[at] = ""
        if _BROKEN in cells:
            errors.add(number, "a formula has an error or no result. Mend it in Excel, and save.")
        else:
            visible.append((number, cells))
    # People hide a column to save room as well as to switch it off.
    if known := sorted(name for name in hidden_columns if schema.meanings(name)):
        raise InputError(
            f"{errors.source}: the column {known[0]!r} is hidden. Show it if its values are to be "
            "used, or else delete it."
        )
    if names := ", ".join(sorted(filter(None, hidden_columns))):
        log.info("%s: hidden columns are left out: %s.", errors.source, names)
    if hidden_rows:
        note = "%s: hidden rows are left out: %d, the first being row %d."
        log.warning(note, errors.source, len(hidden_rows), hidden_rows[0])
    return [
        row._replace(hidden_above=bisect.bisect(hidden_rows, cast(int, row.location)))
        for row in rows_under(header, visible, errors)
    ]


def _is_broken(cell: Any, written: Any) -> bool:
    """A formula that a script wrote has no result until a spreadsheet program saves the file."""
    is_uncomputed = written.data_type == "f" and cell.value is None and cell.data_type == "n"
    return bool(cell.data_type == "e" or is_uncomputed)


def _text(value: Any) -> str:
    if isinstance(value, datetime.time):  # Excel takes a typed 16:9 for a time of day
        return f"{value.hour}:{value.minute:02d}"
    if isinstance(value, datetime.timedelta):  # and 32:9 for a duration
        return "{}:{:02d}".format(*divmod(round(value.total_seconds() / 60), 60))
    return "" if value is None else unescape(str(value)).replace("\r\n", "\n").strip()
