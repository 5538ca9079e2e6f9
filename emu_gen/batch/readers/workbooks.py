"""Excel's `.xlsx`. Each cell becomes the text that a CSV export would hold."""

import datetime
import io
import logging
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from emu_gen.batch.readers import RawRow, tables
from emu_gen.batch.row_errors import RowErrors
from emu_gen.batch.rows import RowOptions
from emu_gen.errors import InputError
from emu_gen.io import files

log = logging.getLogger("emu_gen")

_MAX_UNPACKED = 256 * files.MIB
_MAX_COLUMNS = 256
_EXCEL_ROWS = 2**20


def read_workbook(path: Path, options: RowOptions, errors: RowErrors) -> Iterator[RawRow]:
    data = files.read_bytes(path)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            parts = [one for one in archive.infolist() if not one.filename.startswith("xl/media/")]
        if sum(one.file_size for one in parts) > _MAX_UNPACKED:
            limit = _MAX_UNPACKED // files.MIB
            raise InputError(f"{path} unpacks to more than the limit of {limit} MiB. Export a CSV.")
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it skips
            return iter(_read(data, options, errors))
    except (InputError, MemoryError):
        raise
    except Exception as error:  # openpyxl raises many kinds
        raise InputError(
            f"{path} is damaged, has a password or is no .xlsx file ({error}). Export the table "
            "as CSV."
        ) from None


def _read(data: bytes, options: RowOptions, errors: RowErrors) -> list[RawRow]:
    """Reads the first visible sheet that has a header."""
    # One view has each formula's last result, and the other shows which cells are formulas.
    results, formulas = (
        openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=data_only)
        for data_only in (True, False)
    )
    headers, tops = {}, []
    for sheet in (sheet for sheet in results.worksheets if sheet.sheet_state == "visible"):
        top = [[_text(cell.value) for cell in row] for row in _rows(sheet, tables.TITLE_LINES)]
        candidates = (tables.TableHeader(at, "", cells) for at, cells in enumerate(top))
        if header := tables.best_header(candidates, options):
            headers[sheet.title] = header
        tops += top
    if not headers:
        raise InputError(tables.no_header(errors.source, next(filter(any, tops), []), options))
    (title, header), *others = headers.items()
    if others:
        log.warning("%s has several sheets of prompts. Only %r is read.", errors.source, title)
    if header.index:
        log.info("%s: the rows above row %d are taken as a title.", errors.source, header.index + 1)
    records = _records(results[title], formulas[title], header, errors)
    return list(tables.rows_under(header, records, errors))


def _rows(sheet: Any, count: int) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs write a wrong one, which would hide rows
    return (row for _, row in zip(range(count), sheet.iter_rows(), strict=False))


def _records(
    results: Any, formulas: Any, header: tables.TableHeader, errors: RowErrors
) -> Iterator[tuple[int, list[str]]]:
    pairs = zip(_rows(results, _EXCEL_ROWS), _rows(formulas, _EXCEL_ROWS), strict=True)
    for number, (cells, written) in enumerate(pairs, 1):
        if number <= header.index + 1:
            continue
        if len(cells) > _MAX_COLUMNS and any(cell.value for cell in cells[_MAX_COLUMNS:]):
            raise InputError(f"{errors.source} has more than the limit of {_MAX_COLUMNS} columns")
        if any(map(_is_broken, cells[:_MAX_COLUMNS], written)):
            errors.add(number, "a formula has an error or no result. Mend it in Excel, and save.")
        else:
            yield number, [_text(cell.value) for cell in cells[:_MAX_COLUMNS]]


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
