"""What each column of a prompt file means: an option, data to carry along, or neither."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from emu_gen.io.declarations import aliases_of
from emu_gen.io.option_names import SIDES, normalise
from emu_gen.io.terminal import shell_words
from emu_gen.request import OPTIONS, Request
from emu_gen.tables.paths import is_picture

COLUMNS = (*(name for name in OPTIONS if name != "images"), "id", "n", *SIDES)

_GENEVAL = {"tag", "include", "exclude"}
_LIKE_A_PROMPT = re.compile("prompt|caption|instruction|description|text", re.IGNORECASE)
_SHOWN = 20


def column_name(key: object) -> str:
    """`negative_prompt` for `Negative Prompt` or `negativePrompt`, and `image` for `Image 2`."""
    name = normalise(key)
    if re.fullmatch(r"(image|reference|reference_image)s?_?\d?", name):
        return "image"
    return "prompt" if name == "prompts" else aliases_of(Request).get(name, name)


@dataclass(frozen=True)
class ColumnOptions:
    renamed: tuple[tuple[str, str], ...] = ()  # from --column: our name, and the file's
    keep: tuple[str, ...] = ()  # from --keep

    def options(self, key: object) -> list[str]:
        """The options that the column sets. `--column` can give one column several meanings."""
        if given := [ours for ours, theirs in self.renamed if normalise(theirs) == normalise(key)]:
            return given
        name = column_name(key)
        return [name] if name in COLUMNS and not self.is_data(key) else []

    def is_data(self, key: object) -> bool:
        """Whether `--keep` names the column, or `--column` has put another in its place."""
        name = column_name(key)
        if name != "prompt" and any(normalise(one) in (name, normalise(key)) for one in self.keep):
            return True
        sources = [normalise(theirs) for ours, theirs in self.renamed if ours == name]
        return bool(sources) and normalise(key) not in sources

    def doubtful(self, unknown: Mapping[str, Any]) -> dict[str, Any]:
        """The unknown columns that are errors. Whoever gives `--column` has a file made for other
        tools, so then they are only those that name pictures or look like a mistyped option."""
        free = [name for name in COLUMNS if name not in dict(self.renamed)]
        return {
            key: sample
            for key, sample in unknown.items()
            if not self.renamed or is_picture(sample) or _closest(key, free)
        }


def _closest(key: str, names: Sequence[str] = COLUMNS) -> str | None:
    return next(iter(difflib.get_close_matches(column_name(key), names, n=1, cutoff=0.7)), None)


def read_renamed(value: Any) -> tuple[tuple[str, str], ...]:
    """From `prompt=prompt_en` texts, or from a config's mapping."""
    if isinstance(value, dict):
        value = [f"{ours}={theirs}" for ours, theirs in value.items()]
    pairs: list[tuple[str, str]] = []
    for text in value if isinstance(value, list) else [value]:
        for part in re.split(r",(?=[^,]*=)", str(text)):
            ours, _, theirs = (side.strip() for side in part.partition("="))
            if not theirs or (name := column_name(ours)) not in COLUMNS:
                raise ValueError(
                    f"must be OURS=THE_FILE'S, as in prompt=prompt_en, not {part!r}. Ours are: "
                    f"{', '.join(COLUMNS)}."
                )
            if name != "image" and name in dict(pairs):
                raise ValueError(f"names two columns for {name}")
            pairs.append((name, theirs))
    return tuple(pairs)


def column_flag(ours: str, key: object) -> str:
    return f"--column {shell_words(f'{ours}={key}')}"


def prompt_advice(keys: list[str]) -> str:
    """How to name the prompt's column, with the likeliest of `keys` as the example."""
    key = next(filter(_LIKE_A_PROMPT.search, keys), "NAME")
    return f"If a column holds the prompts, add {column_flag('prompt', key)}."


def describe_unknown(samples: Mapping[str, Any]) -> str:
    """One message for all the unknown columns. `samples` has a value from each."""
    keys = list(samples)[:_SHOWN]
    more = f" and {len(samples) - _SHOWN:,} more" if len(samples) > _SHOWN else ""
    plural = "s" if len(keys) > 1 else ""
    parts = [f"unknown column{plural} {', '.join(repr(key[:60]) for key in keys)}{more}."]
    for key in keys:
        if is_picture(samples[key]) and "mask" in key.lower():
            parts.append(f"If {key} is the edit's mask, add {column_flag('mask', key)}.")
        elif is_picture(samples[key]):
            parts.append(f"If {key} is the picture to edit, add {column_flag('image', key)}.")
        elif close := _closest(key):
            parts.append(f"Did you mean {close}{f' for {key}' if plural else ''}?")
    is_explained = len(parts) > len(keys)
    keep = shell_words(",".join(keys))
    parts.append(f"If {'they are' if plural else 'it is'} just data, add --keep {keep}.")
    if _GENEVAL & set(keys):
        parts.append("Add --layout geneval if this is GenEval's file.")
    elif any(" " in key for key in keys):  # YAML reads `- a sign: OPEN` as a pair
        parts.append("If a name is part of a prompt, put that in quotes.")
    elif not is_explained:
        parts.append(f"The columns are: {', '.join(COLUMNS)}.")
    return " ".join(parts)
