"""What a reader is told about a table's columns, and the rows and errors that it gives back."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from emu_gen.errors import InputError
from emu_gen.messages import Option, as_flag

Location: TypeAlias = int | str  # a line of a file, or a file in a folder

_SHOWN_LOCATIONS, _SHOWN_CAUSES = 8, 100


@dataclass(frozen=True)
class Schema:
    """Tells a header from a title, and one row from a mapping of rows."""

    main: str  # what each row is about, such as `prompt`. A header must have such a column
    meanings: Callable[[str], Collection[str]]  # what a column stands for. Empty if it is unknown
    advice: Callable[[list[str]], str]  # for a table with no header, given its first cells
    main_column: str | None = None  # its name in this file, if the user has given one
    main_is_optional: bool = False  # then any known column makes a header


class RawRow(NamedTuple):
    location: Location
    value: Any  # a mapping from columns to values, or whatever else a document's list holds
    text: str | None = None  # the line itself, in JSON Lines
    name: str | None = None  # its key in a mapping, or its file's name
    hidden_above: int = 0  # a workbook's hidden rows, which are left out


@dataclass
class RowErrors:
    """The errors in a table, collected so that one run reports them all."""

    source: Path | str  # as messages name it
    locations: dict[str, list[Location]] = field(default_factory=dict)  # by cause

    def __bool__(self) -> bool:
        return bool(self.locations)

    def add(
        self, location: Location, cause: str | InputError, columns: Mapping[str, str] | None = None
    ) -> None:
        """`columns` has the file's name for each option that the row sets. An error calls those
        options by these names, and the others by their flags."""

        def spell(option: Option) -> str:
            column = (columns or {}).get("image" if option.name == "images" else option.name)
            if column is None:
                return as_flag(option)
            return column if option.value is None else f"{column} = {option.value}"

        text = cause.message.render(spell) if isinstance(cause, InputError) else cause
        self.locations.setdefault(text, []).append(location)

    def merge(self, other: "RowErrors") -> None:
        for cause, locations in other.locations.items():
            self.locations.setdefault(cause, []).extend(locations)

    def combined(self) -> InputError:
        ordered = sorted(
            (sorted(set(locations)), cause) for cause, locations in self.locations.items()
        )
        lines = [f"{_where(locations)}: {cause}" for locations, cause in ordered]
        if len(lines) == 1:
            return InputError(f"{self.source}, {lines[0]}")
        more = [f"and {len(lines) - _SHOWN_CAUSES:,} more"] if len(lines) > _SHOWN_CAUSES else []
        heading = f"{self.source} has {len(lines):,} faults:"
        return InputError("\n- ".join([heading, *lines[:_SHOWN_CAUSES], *more]))


def _where(locations: list[Location]) -> str:
    listed = ", ".join(map(str, locations[:_SHOWN_LOCATIONS]))
    if len(locations) > _SHOWN_LOCATIONS:
        listed += f" and {len(locations) - _SHOWN_LOCATIONS:,} more"
    if isinstance(locations[0], str):
        return listed
    return f"line {listed}" if len(locations) == 1 else f"lines {listed}"
