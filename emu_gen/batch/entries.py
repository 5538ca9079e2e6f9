"""What a prompt file holds before its values are judged, and what is wrong with it."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from emu_gen.errors import InputError, OptionError
from emu_gen.request import OPTIONS

Place: TypeAlias = int | str  # a line of the prompt file, or a file in the prompt folder

COLUMNS = (*(name for name in OPTIONS if name != "images"), "id", "n", "width", "height")

_SHOWN_PLACES, _SHOWN_CAUSES = 8, 100
_OTHER_NAMES = {
    "prompts": "prompt",
    "negative": "negative_prompt",
    "guidance_scale": "guidance",
    "cfg_scale": "guidance",
    "aspect_ratio": "aspect",
}


@dataclass(frozen=True)
class Entry:
    place: Place
    value: Any  # a prompt, or a mapping from columns to values
    text: str | None = None  # the line itself, in JSON Lines
    name: str | None = None  # its key in a mapping, or its file's name


def column_name(key: object) -> str:
    """`negative_prompt` for `Negative Prompt` or `negativePrompt`, and `image` for `Image 2`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(key).strip(" \t\n\xa0\u200b\ufeff-:"))
    name = re.sub(r"[-\s]+", "_", words.lower())
    if re.fullmatch(r"(image|reference|reference_image)s?_?\d?", name):
        return "image"
    return _OTHER_NAMES.get(name, name)


@dataclass
class Faults:
    """Gathers them all, so that one run shows everything there is to mend."""

    source: Path
    places: dict[str, list[Place]] = field(default_factory=dict)  # by cause

    def __bool__(self) -> bool:
        return bool(self.places)

    def add(self, place: Place, cause: str | InputError) -> None:
        if isinstance(cause, OptionError):  # in a file it is a column, not a flag
            cause = f"{cause.option}: {cause.cause}"
        self.places.setdefault(str(cause), []).append(place)

    def merge(self, other: "Faults") -> None:
        for cause, places in other.places.items():
            self.places.setdefault(cause, []).extend(places)

    def error(self) -> InputError:
        ordered = sorted((sorted(set(places)), cause) for cause, places in self.places.items())
        lines = [f"{_where(places)}: {cause}" for places, cause in ordered]
        if len(lines) == 1:
            return InputError(f"{self.source}, {lines[0]}")
        more = [f"and {len(lines) - _SHOWN_CAUSES:,} more"] if len(lines) > _SHOWN_CAUSES else []
        heading = f"{self.source} has {len(lines):,} faults:"
        return InputError("\n- ".join([heading, *lines[:_SHOWN_CAUSES], *more]))


def where(place: Place) -> str:
    return _where([place])


def _where(places: list[Place]) -> str:
    listed = ", ".join(map(str, places[:_SHOWN_PLACES]))
    if len(places) > _SHOWN_PLACES:
        listed += f" and {len(places) - _SHOWN_PLACES:,} more"
    if isinstance(places[0], str):
        return listed
    return f"line {listed}" if len(places) == 1 else f"lines {listed}"
