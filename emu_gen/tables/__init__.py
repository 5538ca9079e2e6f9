"""Reads a table as people save it: CSV and its relatives, workbooks, JSON, JSON Lines and YAML.

The caller describes its columns with a `Schema`, and validates the values of each `RawRow` itself.
"""

from collections.abc import Iterator
from pathlib import Path

from emu_gen.io import files
from emu_gen.tables import delimited, documents
from emu_gen.tables.rows import RawRow, RowErrors, Schema

__all__ = ["RawRow", "RowErrors", "Schema", "parse_table", "read_table"]

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
YAML_SUFFIXES = (".yaml", ".yml")
TEXT_SUFFIXES = (*DELIMITED_SUFFIXES, ".json", *JSON_LINES_SUFFIXES, *YAML_SUFFIXES)


def suffix_of(path: Path) -> str:
    """Windows hides the `.txt` that its editor adds to `prompts.csv`."""
    return Path(path.name.lower().removesuffix(".txt")).suffix


def read_table(
    path: Path, schema: Schema, errors: RowErrors, encoding: str | None = None
) -> Iterator[RawRow]:
    """An error in one row goes to `errors`. An error that spoils the whole file is raised."""
    if suffix_of(path) in WORKBOOK_SUFFIXES:
        from emu_gen.tables.workbooks import read_workbook  # openpyxl is slow to import

        return read_workbook(path, schema, errors)
    return parse_table(files.read_text(path, encoding=encoding), path, schema, errors)


def parse_table(text: str, path: Path, schema: Schema, errors: RowErrors) -> Iterator[RawRow]:
    """As `read_table`, for a file that has been read already."""
    suffix = suffix_of(path)
    if not text.strip():
        return iter(())
    if suffix in YAML_SUFFIXES:
        return documents.read_yaml(text, path, schema)
    if suffix in (".json", *JSON_LINES_SUFFIXES) or documents.looks_like_json(text):
        return documents.read_json(text, suffix in JSON_LINES_SUFFIXES, schema, errors)
    return delimited.read_csv(text, schema, errors)
