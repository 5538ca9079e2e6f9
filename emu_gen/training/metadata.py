"""Hugging Face's `metadata.jsonl` and `metadata.csv`: a row names a picture and its caption."""

import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from emu_gen.io import files, values
from emu_gen.tables import RawRow, RowErrors, Schema, parse_table
from emu_gen.training.examples import Example, PictureFile

log = logging.getLogger("emu_gen")

ROLES = {
    "file_name": r"file_?name|(target|output|edited)(_image)?(_file_name)?|image(_file_name)?",
    "text": r"text|caption|prompt|(edit_)?instruction|edit_prompt",
    "reference": r"(references?|(reference|input|original|source|conditioning|control)_images?"
    r"|(reference|input|original|source|control)(?=(_?\d)?_file_name))(_?\d)?(_file_names?)?",
}


def read_metadata(
    path: Path,
    name: str,
    prompt: str | None,
    columns: Mapping[str, str],
    encoding: str | None,
    faults: list[str],
) -> list[Example]:
    """`columns` maps a role to the column that has it. `prompt` serves rows with no caption."""
    errors, examples = RowErrors(path), []
    unused: set[str] = set()
    for row in _rows(path, files.read_text(path, encoding=encoding), columns, errors):
        try:
            picture, text, references = _read_row(row.value, prompt, columns)
        except ValueError as error:
            errors.add(row.place, str(error))
            continue
        unused |= {key for key in row.value if _role(key, columns) is None}
        sources = tuple(_picture(path, one) for one in references)
        task, answer = "x2i" if sources else "t2i", (_picture(path, picture),)
        examples.append(Example(f"{name}, line {row.place}", task, text, sources, answer))
    for cause, places in errors.places.items():
        more = f" and {len(places) - 1:,} more" if len(places) > 1 else ""
        faults.append(f"{path}, line {places[0]}{more}: {cause}")
    if unused:
        log.warning(
            "%s: the columns %s are not used. If one names reference pictures, give --column "
            "reference=NAME.",
            *(path, ", ".join(sorted(unused))),
        )
    return examples


def _spelling(key: str) -> str:
    return re.sub(r"[-\s]+", "_", key.strip().lower())


def _role(key: str, columns: Mapping[str, str]) -> str | None:
    name = _spelling(key)
    named = (role for role, column in columns.items() if _spelling(column) == name)
    usual = (r for r, pattern in ROLES.items() if r not in columns and re.fullmatch(pattern, name))
    return next(named, None) or next(usual, None)


def _rows(path: Path, text: str, columns: Mapping[str, str], errors: RowErrors) -> Iterator[RawRow]:
    schema = Schema(
        "file_name",
        meanings=lambda key: [role] if (role := _role(key, columns)) else [],
        advice=lambda cells: "Add a header, or give --column file_name=NAME.",
        main_column=columns.get("file_name"),
    )
    return parse_table(text, path, schema, errors)


def _read_row(
    row: Any, prompt: str | None, columns: Mapping[str, str]
) -> tuple[str, str, list[str]]:
    """The picture, the caption and the references."""
    if not isinstance(row, dict):
        raise ValueError('a row must be like {"file_name": "1.png", "text": "a caption"}')
    found: dict[str, dict[str, Any]] = {role: {} for role in ROLES}
    for key, value in row.items():
        if (role := _role(key, columns)) and value not in (None, "", []):
            found[role][key] = value
    if prompt is not None and not found["text"]:
        found["text"] = {"prompt": prompt}
    for role in ("file_name", "text"):
        if len(found[role]) != 1:
            cause = f"has both {' and '.join(found[role])}" if found[role] else f"has no {role}"
            raise ValueError(f"the row {cause}. Mend it, or give --column {role}=NAME.")
    [picture], [text] = (_texts(found[role], lists=False) for role in ("file_name", "text"))
    return picture, text.strip(), _texts(found["reference"], lists=True)


def _texts(cells: Mapping[str, Any], lists: bool) -> list[str]:
    texts: list[str] = []
    for key, value in sorted(cells.items()):
        try:
            texts += map(values.text, value if lists and isinstance(value, list) else [value])
        except ValueError as error:
            raise ValueError(f"{key} {error}") from None
    return texts


def _picture(table: Path, name: str) -> PictureFile:
    return PictureFile(table.parent / values.path(name.strip().replace("\\", "/")))
