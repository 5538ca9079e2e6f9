"""Chooses the reader for a prompt file or a folder."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from emu_gen.batch import names
from emu_gen.batch.readers import RawRow, documents, folders, tables
from emu_gen.batch.row_errors import RowErrors
from emu_gen.batch.rows import RowOptions
from emu_gen.errors import InputError
from emu_gen.io import files, scripts

log = logging.getLogger("emu_gen")

_OTHER_TABLES = (".xls", ".ods", ".numbers", ".parquet")
_FENCED = re.compile(r"(\s*)```\w*(\n.*\n)```", re.DOTALL)
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^"\n]*"\s*[,\]]')
_MARKDOWN = re.compile(r"^(#+ |```|\| )", re.MULTILINE)
_ONE_A_LINE = "For one prompt a line, name the file .txt."


def read_source(path: Path | None, options: RowOptions, errors: RowErrors) -> Iterator[RawRow]:
    """An error in one row goes to `errors`. An error that spoils the whole file is raised."""
    if path is None:  # the flags give the only row
        return iter([RawRow("--prompt", {})])
    if path.is_dir():
        return folders.read_folder(path, options, errors)
    # Windows hides the `.txt` that its editor adds to `prompts.csv`.
    suffix = Path(path.name.lower().removesuffix(".txt")).suffix
    if suffix in (".xlsx", ".xlsm"):
        from emu_gen.batch.readers.workbooks import read_workbook

        return read_workbook(path, options, errors)
    if suffix in _OTHER_TABLES:
        raise InputError(f"{path}: {suffix} files are not read. Export the table as CSV or .xlsx.")
    if names.is_picture(path.name):
        raise InputError(f"{path} is a picture. Give its folder, or give it as --image.")
    text = files.read_text(path, encoding=options.encoding)
    if not text.strip():
        return iter(())
    if text.startswith("{\\rtf"):
        raise InputError(f"{path} is rich text. Save it as plain text.")
    scripts.refuse(path, text, "Put the prompts in a .txt, .csv, .json or .yaml file.")
    if suffix in (".yaml", ".yml"):
        return documents.read_yaml(text, path, options.columns)
    if fenced := _FENCED.fullmatch(text.rstrip()):  # as copied from a chat. Line numbers stay
        text = fenced[1] + fenced[2]
    if suffix in (".json", ".jsonl", ".ndjson") or _LOOKS_LIKE_JSON.match(text):
        return documents.read_json(text, suffix in (".jsonl", ".ndjson"), options.columns, errors)
    if path.suffix.lower() == ".md" and _MARKDOWN.search(text):
        raise InputError(f"{path} is a Markdown document. {_ONE_A_LINE}")
    return _read_lines(text, suffix in (".csv", ".tsv", ".tab"), options, errors)


def _read_lines(
    text: str, is_csv: bool, options: RowOptions, errors: RowErrors
) -> Iterator[RawRow]:
    """A table, or one prompt a line."""
    lines = text.split("\n")  # not splitlines, which also breaks at marks that a prompt may hold
    header = tables.find_header(lines, options)
    if is_csv and header is None:
        first = next(line for line in lines if line.strip())
        cells = [cell.strip(' "') for cell in re.split(r"[,;\t|]", first[:1000])]
        raise InputError(f"{tables.no_header(errors.source, cells, options)} {_ONE_A_LINE}")
    if header and (is_csv or _is_table(lines, header, options)):
        if not is_csv:
            note = "%s has a header on line %d, so it is read as a table."
            log.info(note, errors.source, header.index + 1)
        return tables.read_table(lines, header, errors)
    return (RawRow(number, line) for number, line in enumerate(lines, 1) if line.strip())


def _is_table(lines: list[str], header: tables.TableHeader, options: RowOptions) -> bool:
    """Excel saves tables as .txt too. But `a quick, prompt, polite waiter` is a prompt."""
    cells, columns = [name for name in header.names if name], options.columns
    if len(cells) == 1:
        return not any(line.strip() for line in lines[: header.index])
    is_known = all(columns.options(cell) or columns.is_data(cell) for cell in cells)
    return header.delimiter == "\t" or is_known or bool(columns.renamed)
