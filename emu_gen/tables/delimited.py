"""CSV and its relatives, as spreadsheets export them and as people type them."""

import csv
import logging
import re
from collections.abc import Iterator

from emu_gen.tables.headers import TITLE_LINES, TableHeader, best_header, no_header, rows_under
from emu_gen.tables.rows import RawRow, RowErrors, Schema

log = logging.getLogger("emu_gen")

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, commas belong to the text


def read_csv(text: str, schema: Schema, errors: RowErrors) -> Iterator[RawRow]:
    lines = text.split("\n")  # not splitlines, which also breaks at marks that a cell may hold
    if header := find_header(lines, schema):
        return read_lines(lines, header, errors)
    first = next(line for line in lines if line.strip())
    cells = [cell.strip(' "') for cell in re.split(f"[{_DELIMITERS}]", first[:1000])]
    raise no_header(errors.source, cells, schema)


def find_header(lines: list[str], schema: Schema) -> TableHeader | None:
    candidates = []
    for index, line in enumerate(lines[:TITLE_LINES]):
        for delimiter in _DELIMITERS:
            names = _split(line[:10_000], delimiter)
            used = delimiter if len(names) > 1 else _NO_DELIMITER
            candidates.append(TableHeader(index, used, names))
    return best_header(candidates, schema)


def read_lines(lines: list[str], header: TableHeader, errors: RowErrors) -> Iterator[RawRow]:
    above = [line for line in lines[: header.index] if line.strip(f'{_DELIMITERS} "')]
    if titles := [line for line in above if not re.fullmatch(r'"?sep=."?\s*', line)]:
        log.info(
            "%s: the header is on line %d, and what is above it (%r) is taken as a title.",
            *(errors.source, header.index + 1, titles[0].strip(f'{_DELIMITERS} "')[:40]),
        )
    return rows_under(header, _records(lines, header, errors), errors)


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _records(
    lines: list[str], header: TableHeader, errors: RowErrors
) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line number and cells. After an error, reading goes on one line down."""
    at, delimiter = header.index + 1, header.delimiter
    padding = re.compile(f'" +(?={re.escape(delimiter)}|$)')
    while at < len(lines):
        first = at + 1
        try:
            cells, used = _record(lines, at, delimiter)
        except csv.Error:
            cells, used = [], 1
            try:  # columns lined up with spaces after the closing quotes
                cells, _ = _record([padding.sub('"', lines[at])], 0, delimiter)
            except csv.Error:
                if delimiter in ("\t", _NO_DELIMITER):  # such files often use no quoting
                    cells = lines[at].split(delimiter)
                else:
                    errors.add(
                        first,
                        "a cell starts with a quote and does not end with one. Put the whole "
                        'cell in quotes, and write each quote inside it twice ("").',
                    )
        at += used
        yield first, [cell.strip() for cell in cells]


def _record(lines: list[str], at: int, delimiter: str) -> tuple[list[str], int]:
    """The cells, and how many lines they took. Without `strict`, a stray quote swallows rows."""
    rest = (f"{lines[index]}\n" for index in range(at, len(lines)))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    return next(reader), reader.line_num
