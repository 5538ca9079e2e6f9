"""Chooses the reader for a prompt file or a folder."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from emu_gen.batch.columns import COLUMNS, column_name
from emu_gen.batch.readers import RawRow, documents, tables
from emu_gen.batch.row_errors import RowErrors
from emu_gen.errors import InputError
from emu_gen.io import files

log = logging.getLogger("emu_gen")

_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers", ".parquet")
_FENCED = re.compile(r"(\s*)```\w*(\n.*\n)```", re.DOTALL)
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^"\n]*"\s*[,\]]')


def read_source(path: Path, encoding: str | None, errors: RowErrors) -> Iterator[RawRow]:
    """An error in one row goes to `errors`. An error that spoils the whole file is raised."""
    if path.is_dir():
        return _read_folder(path, encoding, errors)
    # Windows hides the `.txt` that its editor adds to `prompts.csv`.
    suffix = Path(path.name.lower().removesuffix(".txt")).suffix
    if suffix in _SPREADSHEETS:
        raise InputError(f"{path}: {suffix} files are not read. Export the table as CSV.")
    text = files.read_text(path, encoding=encoding)
    if not text.strip():
        return iter(())
    if text.startswith("{\\rtf"):
        raise InputError(f"{path} is rich text. Save it as plain text.")
    if suffix in (".yaml", ".yml"):
        return documents.read_yaml(text, path)
    if fenced := _FENCED.fullmatch(text.rstrip()):  # as copied from a chat. Line numbers stay
        text = fenced[1] + fenced[2]
    if suffix in (".json", ".jsonl", ".ndjson") or _LOOKS_LIKE_JSON.match(text):
        return documents.read_json(text, errors)
    lines = text.split("\n")  # not splitlines, which also breaks at marks that a prompt may hold
    header = tables.find_header(lines)
    if suffix in (".csv", ".tsv", ".tab"):
        if header is None:
            first = next(line for line in lines if line.strip())
            raise InputError(
                f"{path} has no column named prompt: it begins with {first[:60]!r}. Add a header "
                "or rename the column. For one prompt a line, name the file .txt."
            )
        return tables.read_table(lines, header, errors)
    if header and _is_table(lines, header):
        log.info("%s has a header on line %d, so it is read as a table.", path, header.index + 1)
        return tables.read_table(lines, header, errors)
    return (RawRow(number, line) for number, line in enumerate(lines, 1) if line.strip())


def _is_table(lines: list[str], header: tables.TableHeader) -> bool:
    """Excel saves tables as .txt too. But `a quick, prompt, polite waiter` is a prompt."""
    names = [column_name(name) for name in header.names if name]
    if len(names) == 1:
        return not any(line.strip() for line in lines[: header.index])
    return header.delimiter == "\t" or all(name in COLUMNS for name in names)


def _read_folder(folder: Path, encoding: str | None, errors: RowErrors) -> Iterator[RawRow]:
    try:
        found = [path for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    texts = sorted((path for path in found if path.suffix.lower() == ".txt"), key=_counting_order)
    if not texts:
        raise InputError(f"{folder} has no .txt files. Give a prompt file, or a folder of them.")
    if len(texts) < len(found):
        log.info("Only the .txt files in %s are read: %d of %d.", folder, len(texts), len(found))
    for path in texts:
        try:
            yield RawRow(path.name, files.read_text(path, encoding=encoding), name=path.stem)
        except InputError as error:
            errors.add(path.name, error)


def _counting_order(path: Path) -> tuple[list[str], str]:
    """Sorts 2 before 10, in the same way on every machine: a row's position gives its seed."""
    parts = re.split(r"([0-9]+)", path.stem)
    return [part.zfill(30) if at % 2 else part for at, part in enumerate(parts)], path.name
