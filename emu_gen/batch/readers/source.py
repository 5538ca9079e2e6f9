"""Chooses the reader for a prompt file or a folder."""

import re
from collections.abc import Iterator
from pathlib import Path

from emu_gen.batch import names
from emu_gen.batch.readers import RawRow, documents, folders, tables
from emu_gen.batch.row_errors import RowErrors
from emu_gen.batch.rows import RowOptions
from emu_gen.errors import InputError
from emu_gen.io import files, scripts

_FENCED = re.compile(r"(\s*)```\w*(\n.*\n)```", re.DOTALL)
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^"\n]*"\s*[,\]]')
_MARKDOWN = re.compile(r"^(#+ |```|\| )", re.MULTILINE)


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
    if not (text := _read_text(path, suffix, options.encoding)).strip():
        return iter(())
    if suffix in (".yaml", ".yml"):
        return documents.read_yaml(text, path, options.columns)
    if suffix in (".json", ".jsonl", ".ndjson") or _LOOKS_LIKE_JSON.match(text):
        return documents.read_json(text, suffix in (".jsonl", ".ndjson"), options.columns, errors)
    lines = text.split("\n")  # not splitlines, which also breaks at marks that a prompt may hold
    if suffix in (".csv", ".tsv", ".tab"):
        return tables.read_csv(lines, options, errors)
    if header := tables.find_header_in_text(lines, options, errors.source):
        return tables.read_table(lines, header, errors)
    return (RawRow(number, line) for number, line in enumerate(lines, 1) if line.strip())


def _read_text(path: Path, suffix: str, encoding: str | None) -> str:
    """Refuses the kinds of file whose lines would otherwise be taken for prompts."""
    if suffix in (".xls", ".ods", ".numbers", ".parquet"):
        raise InputError(f"{path}: {suffix} files are not read. Export the table as CSV or .xlsx.")
    if names.is_picture(path.name):
        raise InputError(f"{path} is a picture. Give its folder, or give it as --image.")
    text = files.read_text(path, encoding=encoding)
    if fenced := _FENCED.fullmatch(text.rstrip()):  # as copied from a chat. Line numbers stay
        text = fenced[1] + fenced[2]
    if text.startswith("{\\rtf"):
        raise InputError(f"{path} is rich text. Save it as plain text.")
    if path.suffix.lower() == ".md" and _MARKDOWN.search(text):
        raise InputError(f"{path} is a Markdown document. {tables.ONE_A_LINE}")
    scripts.refuse(path, text, "Put the prompts in a .txt, .csv, .json or .yaml file.")
    return text
