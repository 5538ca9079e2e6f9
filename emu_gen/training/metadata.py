"""Hugging Face's `metadata.jsonl` and `metadata.csv`: a row names a picture and its caption."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from emu_gen.io import values
from emu_gen.tables import RowErrors, Schema, read_table
from emu_gen.tables.paths import is_picture, locate, locate_all
from emu_gen.training.examples import DataSource, Example, is_test_split

log = logging.getLogger("emu_gen")

# The usual names of the column that has each role.
ROLES = {
    "file_name": r"file_?name|(target|output|edited|after)(_image)?(_file_name)?"
    r"|image(_file_name)?",
    "text": r"text|caption|prompt|(edit_)?instruction|edit_prompt",
    "reference": r"(references?|(reference|input|original|source|conditioning|control|before|edit)"
    r"_images?|(reference|input|original|source|control)(?=(_?\d)?_file_name))(_?\d)?"
    r"(_file_names?)?",
    "unused": r"unnamed:_\d+",  # the index that pandas has read back and written again
}
# These also say where a picture is from, or hold text. They are references if they name pictures.
_MAYBE_REFERENCE = re.compile(r"(source|input|control|before|original)(_?\d)?")


def read_metadata(
    path: Path, name: str, source: DataSource, encoding: str | None, faults: list[str]
) -> list[Example]:
    """The examples of the good rows. What is wrong with the others goes to `faults`."""
    errors, examples, columns = RowErrors(path), [], source.columns
    schema = Schema(
        "file_name",
        meanings=lambda key: [role] if (role := _role(key, columns)) else [],
        advice=lambda cells: "Add a header, or give --column file_name=NAME.",
        main_column=next(iter(columns.get("file_name", ())), None),
    )
    rows = list(read_table(path, schema, errors, encoding))
    roles = _roles([row.value for row in rows if isinstance(row.value, dict)], columns)
    test_rows = 0
    for row in rows:
        try:
            cells = _cells_by_role(row.value, roles, columns)
            if any(map(is_test_split, map(str, cells["split"].values()))):
                test_rows += 1
            else:
                examples.append(
                    _example(f"{name}, line {row.location}", cells, path.parent, source)
                )
        except ValueError as error:
            errors.add(row.location, str(error))
    for cause, locations in errors.locations.items():
        more = f" and {len(locations) - 1:,} more" if len(locations) > 1 else ""
        faults.append(f"{path}, line {locations[0]}{more}: {cause}")
    if test_rows:
        log.warning("%s: rows of test and validation splits are left out: %d.", path, test_rows)
    if not errors and (unknown := [key for key, role in roles.items() if role == "unknown"]):
        log.warning("%s: the columns %s are not used.", path, ", ".join(sorted(unknown)))
    return examples


def _spelling(key: object) -> str:
    return re.sub(r"[-\s]+", "_", str(key).strip().lower())


def _role(key: str, columns: Mapping[str, Sequence[str]]) -> str | None:
    """By the column's name alone."""
    name = _spelling(key)
    named = (role for role, given in columns.items() if name in map(_spelling, given))
    usual = (r for r, pattern in ROLES.items() if r not in columns and re.fullmatch(pattern, name))
    return next(named, None) or next(usual, None)


def _roles(rows: list[dict[str, Any]], columns: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Each column's role, or `split`, or `unknown`."""
    roles = {}
    for key in dict.fromkeys(key for row in rows for key in row):
        name, role = _spelling(key), _role(key, columns)
        if not role and "reference" not in columns and _MAYBE_REFERENCE.fullmatch(name):
            role = "reference" if any(_names_pictures(row.get(key)) for row in rows) else None
        roles[key] = role or ("split" if name == "split" else "unknown")
    return roles


def _names_pictures(cell: Any) -> bool:
    """An address on the web only says where a picture is from."""
    if isinstance(cell, dict | list):
        return any(map(_names_pictures, cell.values() if isinstance(cell, dict) else cell))
    return isinstance(cell, str) and "://" not in cell and is_picture(cell.strip('"|; '))


def _cells_by_role(
    row: Any, roles: Mapping[str, str], columns: Mapping[str, Sequence[str]]
) -> dict[str, dict[str, Any]]:
    """The cells that are not empty, in the order of `--column`, or else of their columns' names."""
    if not isinstance(row, dict):
        raise ValueError('a row must be like {"file_name": "1.png", "text": "a caption"}')
    order = [_spelling(name) for name in columns.get("reference", ())]
    cells: dict[str, dict[str, Any]] = {role: {} for role in (*ROLES, "split", "unknown")}
    for key in sorted(row, key=lambda k: ([_spelling(k) != name for name in order], str(k))):
        if row[key] not in (None, "", []):
            cells[roles[key]][key] = row[key]
    return cells


def _example(
    name: str, cells: Mapping[str, Mapping[str, Any]], folder: Path, source: DataSource
) -> Example:
    for role in ("file_name", "text"):
        found = cells[role]
        if len(found) > 1 or not (found or (role == "text" and source.prompt is not None)):
            cause = f"has both {' and '.join(found)}" if found else f"has no {role}"
            raise ValueError(f"the row {cause}. Mend it, or give --column {role}=NAME.")
    for key, cell in cells["unknown"].items():
        if _names_pictures(cell):
            raise ValueError(
                f"the column {key} names pictures. Give --column reference={key} if they are the "
                f"references of edits, or --column unused={key}."
            )

    def read(role: str, reader: values.Reader) -> list[Any]:
        found = []
        for key, cell in cells[role].items():
            try:
                found += reader(cell)
            except ValueError as error:
                raise ValueError(f"{key} {error}") from None
        return found

    [picture] = read("file_name", lambda cell: [locate(cell, folder)])
    references = read("reference", lambda cell: locate_all(cell, folder))
    # A list may hold the tags of one caption, or several captions, just as lines may.
    lines = read("text", lambda cell: map(values.text, cell if isinstance(cell, list) else [cell]))
    prompts = source.prompts_in("\n".join(lines).strip())
    return Example.of_picture(name, prompts, references, picture)
