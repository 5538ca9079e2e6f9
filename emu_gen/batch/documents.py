"""JSON, JSON Lines and YAML, with the line on which each row begins.

A document is a list of rows, that list under `prompts`, a mapping from ids to rows, or one row.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from emu_gen.batch.entries import Entry, Faults, column_name
from emu_gen.errors import InputError
from emu_gen.io.yaml_text import read_yaml

_Lines = Callable[[str | None], list[int]]  # of the document's members, or those under one key
_GAP = re.compile(r"[\s,:]*")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):  # the library would keep the last in silence
        keys = [key for key, _ in pairs]
        raise ValueError(f"{next(key for key in keys if keys.count(key) > 1)!r} is given twice")
    return mapping


_DECODER = json.JSONDecoder(object_pairs_hook=_unique, strict=False)


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return (
            f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at').lower()}. "
            "JSON has double quotes, no comments, and no comma after the last value."
        )
    return "nested too deeply" if isinstance(error, RecursionError) else str(error)


def read_json(text: str, faults: Faults, as_lines: bool) -> Iterator[Entry]:
    """People mix up .json and .jsonl, so the content decides. `as_lines` is what the name says."""
    start = len(text) - len(text.lstrip())
    try:
        document, end = _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        if as_lines and not re.match(r"\s*[\[{]\s*\n", text):
            yield from _json_lines(text, faults)
        else:
            faults.add(getattr(error, "lineno", 1), _cause(error))
        return
    is_one_line = "\n" not in text[start:end]
    if is_one_line and (text[end:].strip() or (as_lines and _is_row(document))):
        yield from _json_lines(text, faults)
    elif text[end:].strip():  # objects over several lines each, as jq prints them
        try:
            for line, _, value in _values(text, start):
                yield Entry(line, value)
        except (ValueError, RecursionError) as error:
            faults.add(getattr(error, "lineno", 1), _cause(error))
    else:
        yield from _rows(document, lambda key: _json_member_lines(text, start, key), faults.source)


def _json_lines(text: str, faults: Faults) -> Iterator[Entry]:
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip().removesuffix(","):
            try:
                yield Entry(number, _DECODER.decode(line), text=line)
            except (ValueError, RecursionError) as error:
                faults.add(number, _cause(error))


def _values(text: str, at: int, inside: bool = False) -> Iterator[tuple[int, int, Any]]:
    """The line, the offset and the value of each, up to the text's end or the bracket's."""
    line, counted = 1, 0
    while (gap := _GAP.match(text, at)) and (at := gap.end()) < len(text):
        if inside and text[at] in "]}":
            return
        line, counted = line + text.count("\n", counted, at), at
        value, at = _DECODER.raw_decode(text, at)
        yield line, counted, value


def _json_member_lines(text: str, start: int, key: str | None) -> list[int]:
    if key is not None:
        members = _values(text, start + 1, inside=True)
        pairs = zip(members, members, strict=True)
        start = next(value[1] for name, value in pairs if name[2] == key)
    lines = [line for line, _, _ in _values(text, start + 1, inside=True)]
    return lines[::2] if text[start] == "{" else lines


def read_yaml_rows(path: Path, text: str) -> Iterator[Entry]:
    def lines(key: str | None) -> list[int]:
        node: Any = yaml.compose(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        if key is not None:
            node = next(value for name, value in node.value if name.value == key)
        members = [one[0] if isinstance(one, tuple) else one for one in node.value]
        return [member.start_mark.line + 1 for member in members]

    if (document := read_yaml(path)) is not None:
        yield from _rows(document, lines, path)


def _is_row(document: Any) -> bool:
    return isinstance(document, str) or (
        isinstance(document, dict)
        and any(column_name(k) == "prompt" and isinstance(v, str) for k, v in document.items())
    )


def _rows(document: Any, lines: _Lines, path: Path) -> Iterator[Entry]:
    if not isinstance(document, list | dict):
        raise InputError(f"{path} holds no list. For one prompt a line, name the file .txt.")
    if _is_row(document):
        yield Entry(1, document)
        return
    key = None
    if isinstance(document, dict):
        key = next((key for key in document if column_name(key) == "prompt"), None)
    if key is not None:
        if others := [str(other) for other in document if other != key]:
            raise InputError(
                f"{path}: {', '.join(others)} cannot stand beside {key}. Give options in each "
                "row, or for all rows as flags or with --config."
            )
        document = document[key]
        if not isinstance(document, list | dict):
            raise InputError(f"{path}: {key} must be a list")
    numbers = lines(key)
    if len(numbers) != len(document):  # YAML's merge key
        numbers = [numbers[0]] * len(document)
    for line, member in zip(numbers, document, strict=True):
        if isinstance(document, dict):
            yield Entry(line, document[member], name=str(member))
        else:
            yield Entry(line, member)
