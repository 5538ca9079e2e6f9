"""The errors in a prompt file, collected so that one run reports them all."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from emu_gen.errors import InputError, OptionError

Place: TypeAlias = int | str  # a line of the prompt file, or a file in the prompt folder

_SHOWN_PLACES, _SHOWN_CAUSES = 8, 100


@dataclass
class RowErrors:
    source: Path | str  # as messages name it
    places: dict[str, list[Place]] = field(default_factory=dict)  # by cause

    def __bool__(self) -> bool:
        return bool(self.places)

    def add(self, place: Place, cause: str | InputError) -> None:
        if isinstance(cause, OptionError):  # in a file it is a column, not a flag
            cause = f"{cause.option}: {cause.cause}"
        self.places.setdefault(str(cause), []).append(place)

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
