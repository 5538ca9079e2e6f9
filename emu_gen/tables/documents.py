"""JSON, JSON Lines and YAML, with the line on which each row begins.

A document is a list of rows, that list under a key such as `prompts`, a mapping from ids to rows,
or one row.
"""

import functools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from emu_gen.errors import InputError
from emu_gen.io.option_names import normalise
from emu_gen.io.yaml_text import parse_yaml
from emu_gen.tables.rows import RawRow, RowErrors, Schema

# Gives the line of each member of the document, or of each member under one of its keys.
_MemberLines = Callable[[str | None], list[int]]
_SEPARATORS = re.compile(r"[\s,:]*")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^"\n]*"\s*[,\]]')


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):  # the library would silently keep the last
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{key!r} is given twice")
    return mapping


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def looks_like_json(text: str) -> bool:
    return bool(_JSON_START.match(text))


def read_json(
    text: str, named_as_lines: bool, schema: Schema, errors: RowErrors
) -> Iterator[RawRow]:
    """People mix up .json and .jsonl, so the name decides only where the content does not."""
    first, _, others = text.strip().partition("\n")
    # A value that spans several lines is complete on neither its first line nor its last.
    if others and (_is_json(first) or _is_json(others.rpartition("\n")[2])):
        yield from _json_lines(text, errors)
        return
    try:
        found = list(_values(text, 0))
    except (ValueError, RecursionError) as error:
        errors.add(getattr(error, "lineno", 1), _cause(error))
        return
    if len(found) != 1:  # rows of several lines each, as jq prints them
        yield from (RawRow(line, value) for line, _, value in found)
        return
    [(line, start, document)] = found
    if _is_row(document, schema) or (named_as_lines and _is_flat(document)):
        yield RawRow(line, document, None if others else first.removesuffix(","))
    else:
        lines = functools.partial(_json_member_lines, text, start)
        yield from _rows(document, lines, errors.source, schema)


def _is_json(line: str) -> bool:
    try:
        _DECODER.decode(line.strip().removesuffix(","))
    except (ValueError, RecursionError):
        return False
    return True


def _json_lines(text: str, errors: RowErrors) -> Iterator[RawRow]:
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip().removesuffix(","):
            try:
                yield RawRow(number, _DECODER.decode(line), text=line)
            except (ValueError, RecursionError) as error:
                errors.add(number, _cause(error))


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return (
            f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at').lower()}. "
            "JSON has double quotes, no comments, and no comma after the last value."
        )
    return "nested too deeply" if isinstance(error, RecursionError) else str(error)


def _values(text: str, at: int, in_brackets: bool = False) -> Iterator[tuple[int, int, Any]]:
    """The line, offset and value of each JSON value, up to the text's end or a closing bracket."""
    line, counted = 1, 0
    while (gap := _SEPARATORS.match(text, at)) and (at := gap.end()) < len(text):
        if in_brackets and text[at] in "]}":
            return
        line, counted = line + text.count("\n", counted, at), at
        value, at = _DECODER.raw_decode(text, at)
        yield line, counted, value


def _json_member_lines(text: str, start: int, key: str | None) -> list[int]:
    if key is not None:  # it is the document's only key, so its value is the second member
        _, (_, start, _) = _values(text, start + 1, in_brackets=True)
    lines = [line for line, _, _ in _values(text, start + 1, in_brackets=True)]
    return lines[::2] if text[start] == "{" else lines


def read_yaml(text: str, path: Path, schema: Schema) -> Iterator[RawRow]:
    document, root = parse_yaml(text, path)

    def lines(key: str | None) -> list[int]:
        members = (root if key is None else root.value[-1][1]).value
        return [(one[0] if isinstance(one, tuple) else one).start_mark.line + 1 for one in members]

    return iter(()) if document is None else _rows(document, lines, path, schema)


def _is_row(document: Any, schema: Schema) -> bool:
    return isinstance(document, str) or (
        isinstance(document, dict)
        and any(
            schema.main in schema.meanings(str(k)) and isinstance(v, str)
            for k, v in document.items()
        )
    )


def _is_flat(document: Any) -> bool:
    """Such as {"caption": "a fox"}, which can be one row or a mapping from ids to prompts."""
    return isinstance(document, dict) and not any(
        isinstance(value, dict | list) for value in document.values()
    )


def _rows(document: Any, lines: _MemberLines, path: Path | str, schema: Schema) -> Iterator[RawRow]:
    if not isinstance(document, list | dict):
        raise InputError(f"{path} holds no list of rows. {schema.advice([])}")
    if _is_row(document, schema):
        yield RawRow(1, document)
        return
    key = None
    if isinstance(document, dict):
        key = next(
            (key for key in document if normalise(key).removesuffix("s") == schema.main), None
        )
    if key is not None:
        if others := [str(other) for other in document if other != key]:
            raise InputError(
                f"{path}: {', '.join(others)} cannot stand beside {key}. Give options in each "
                "row, or for all rows as flags or with --config."
            )
        document = document[key]
        if not isinstance(document, list | dict):
            raise InputError(f"{path}: {key} must be a list")
    # YAML's merge key can leave more lines than members.
    for line, member in zip(lines(key), document, strict=False):
        if isinstance(document, dict):
            yield RawRow(line, document[member], name=str(member))
        else:
            yield RawRow(line, member)
