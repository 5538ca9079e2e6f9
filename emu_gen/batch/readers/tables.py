"""CSV and its relatives, as spreadsheets export them and as people type them."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from emu_gen.batch.columns import prompt_advice
from emu_gen.batch.readers import RawRow
from emu_gen.batch.row_errors import RowErrors
from emu_gen.batch.rows import RowOptions
from emu_gen.errors import InputError

log = logging.getLogger("emu_gen")

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, commas belong to the prompts
TITLE_LINES = 50
ONE_A_LINE = "For one prompt a line, name the file .txt."


@dataclass(frozen=True)
class TableHeader:
    index: int  # of its line
    delimiter: str  # empty in a workbook
    names: list[str]


def read_csv(lines: list[str], options: RowOptions, errors: RowErrors) -> Iterator[RawRow]:
    if header := find_header(lines, options):
        return read_table(lines, header, errors)
    first = next(line for line in lines if line.strip())
    cells = [cell.strip(' "') for cell in re.split(f"[{_DELIMITERS}]", first[:1000])]
    raise InputError(f"{no_header(errors.source, cells, options)} {ONE_A_LINE}")


def find_header_in_text(
    lines: list[str], options: RowOptions, source: object
) -> TableHeader | None:
    """Excel saves tables as .txt too. But `a quick, prompt, polite waiter` is a prompt."""
    if (header := find_header(lines, options)) is None:
        return None
    cells, columns = [name for name in header.names if name], options.columns
    if len(cells) == 1:
        is_header = not any(line.strip() for line in lines[: header.index])
    else:
        is_known = all(columns.options(cell) or columns.is_data(cell) for cell in cells)
        is_header = header.delimiter == "\t" or is_known or bool(columns.renamed)
    if is_header:
        log.info("%s has a header on line %d, so it is read as a table.", source, header.index + 1)
    return header if is_header else None


def find_header(lines: list[str], options: RowOptions) -> TableHeader | None:
    candidates = []
    for index, line in enumerate(lines[:TITLE_LINES]):
        for delimiter in _DELIMITERS:
            names = _split(line[:10_000], delimiter)
            used = delimiter if len(names) > 1 else _NO_DELIMITER
            candidates.append(TableHeader(index, used, names))
    return best_header(candidates, options)


def best_header(candidates: Iterable[TableHeader], options: RowOptions) -> TableHeader | None:
    """The one with the most known columns. It must have `prompt`, unless the command gives one."""
    scored = []
    for header in candidates:
        known = [option for name in header.names for option in options.columns.options(name)]
        if "prompt" in known or (known and options.has_prompt):
            is_exact = "prompt" in map(str.lower, header.names)
            scored.append(((len(known), is_exact, -header.index, len(header.names)), header))
    return max(scored, key=lambda pair: pair[0])[1] if scored else None


def no_header(source: object, first_cells: list[str], options: RowOptions) -> str:
    wanted = dict(options.columns.renamed).get("prompt", "prompt")
    return (
        f"{source} has no column named {wanted}: it begins with {', '.join(first_cells)[:100]!r}. "
        f"{prompt_advice(first_cells)} Otherwise add a header."
    )


def read_table(lines: list[str], header: TableHeader, errors: RowErrors) -> Iterator[RawRow]:
    above = [line for line in lines[: header.index] if line.strip(f'{_DELIMITERS} "')]
    if titles := [line for line in above if not re.fullmatch(r'"?sep=."?\s*', line)]:
        log.info(
            "%s: the header is on line %d, and what is above it (%r) is taken as a title.",
            *(errors.source, header.index + 1, titles[0].strip(f'{_DELIMITERS} "')[:40]),
        )
    return rows_under(header, _records(lines, header, errors), errors)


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
