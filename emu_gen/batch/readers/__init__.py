"""Prompt files of each kind, read as raw rows. `batch.row_parser` then validates the values."""

from typing import Any, NamedTuple

from emu_gen.batch.row_errors import Place


class RawRow(NamedTuple):
    place: Place
    value: Any  # a prompt, or a mapping from columns to values
    text: str | None = None  # the line itself, in JSON Lines
    name: str | None = None  # its key in a mapping, or its file's name
