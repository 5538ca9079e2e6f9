"""What a reader is told about a table's columns, and the rows and errors that it gives back."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from emu_gen.errors import InputError
from emu_gen.messages import Option, as_flag

Place: TypeAlias = int | str  # a line of a file, or a file in a folder

_SHOWN_PLACES, _SHOWN_CAUSES = 8, 100


@dataclass(frozen=True)
class Schema:
    """Tells a header from a title, and one row from a mapping of rows."""

    main: str  # what each row is about, such as `prompt`. A header must have such a column
    meanings: Callable[[str], Collection[str]]  # what a column stands for. Empty if it is unknown
    advice: Callable[[list[str]], str]  # for a table with no header, given its first cells
    main_column: str | None = None  # its name in this file, if the user has given one
    main_is_optional: bool = False  # then any known column makes a header


class RawRow(NamedTuple):
    place: Place
    value: Any  # a mapping from columns to values, or whatever else a document's list holds
    text: str | None = None  # the line itself, in JSON Lines
    name: str | None = None  # its key in a mapping, or its file's name
    hidden_above: int = 0  # a workbook's hidden rows, which are left out


@dataclass
class RowErrors:
    """The errors in a table, collected so that one run reports them all."""

    source: Path | str  # as messages name it
    places: dict[str, list[Place]] = field(default_factory=dict)  # by cause

    def __bool__(self) -> bool:
        return bool(self.places)

    def add(
        self, place: Place, cause: str | InputError, columns: Mapping[str, str] | None = None
    ) -> None:
        """`columns` has the file's name for each option that the row sets. An error calls those
        options by these names, and the others by their flags."""

        def spell(option: Option) -> str:
            column = (columns or {}).get("image" if option.name == "images" else option.name)
            if column is None:
                return as_flag(option)
            return column if option.value is None else f"{column} = {option.value}"

        text = cause.message.render(spell) if isinstance(cause, InputError) else cause
        self.places.setdefault(text, []).append(place)

    def merge(self, other: "RowErrors") -> None:
        for cause, places in other.places.items():
            self.places.setdefault(cause, []).extend(places)

    def combined(self) -> InputError:
        ordered = sorted((sorted(set(places)), cause) for cause, places in self.places.items())
        lines = [f"{_where(places)}: {cause}" for places, cause in ordered]
        if len(lines) == 1:
            return InputError(f"{self.source}, {lines[0]}")
        more = [f"and {len(lines) - _SHOWN_CAUSES:,} more"] if len(lines) > _SHOWN_CAUSES else []
        heading = f"{self.source} has {len(lines):,} faults:"
        return InputError("\n- ".join([heading, *lines[:_SHOWN_CAUSES], *more]))


def _where(places: list[Place]) -> str:
    listed = ", ".join(map(str, places[:_SHOWN_PLACES]))
    if len(places) > _SHOWN_PLACES:
        listed += f" and {len(places) - _SHOWN_PLACES:,} more"
    if isinstance(places[0], str):
        return listed
    return f"line {listed}" if len(places) == 1 else f"lines {listed}"
