"""`--vary`: every row in every combination of some options' values."""

import csv
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from emu_gen.batch.adapters import VariedAdapter, read_varied
from emu_gen.batch.columns import column_name
from emu_gen.io import values
from emu_gen.io.declarations import declared
from emu_gen.request import Request

MAX_COMBINATIONS = 10_000
Combination: TypeAlias = tuple[tuple[str, str], ...]  # options, and their values as typed

_RANGE = re.compile(r"(\d{1,20})\s*\.\.\s*(\d{1,20})")
_TOO_MANY = f"gives more than the limit of {MAX_COMBINATIONS:,} combinations"


class Axis(NamedTuple):
    option: str
    values: tuple[str, ...]
    adapters: Mapping[str, VariedAdapter | None] = {}  # by value, if the option is `lora`


def combinations(axes: tuple[Axis, ...]) -> Iterator[Combination]:
    """The last axis changes fastest. With no axes there is one combination, which is empty."""
    return itertools.product(*([(axis.option, one) for one in axis.values] for axis in axes))


def read_axes(value: Any, folder: Path = Path()) -> tuple[Axis, ...]:
    """From texts such as `guidance=1,3,5` and `seed=1..4`, or from a config's mapping.

    An adapter's path may start from `folder`.
    """
    if isinstance(value, dict):
        pairs = list(value.items())
    else:
        pairs = [_split(str(text)) for text in (value if isinstance(value, list) else [value])]
    axes = tuple(_axis(column_name(key), listed, folder) for key, listed in pairs)
    if len({axis.option for axis in axes}) < len(axes):
        raise ValueError("names an option twice. Give all its values at once, as in seed=1,2,3")
    if math.prod(len(axis.values) for axis in axes) > MAX_COMBINATIONS:
        raise ValueError(_TOO_MANY)
    return axes


def _split(text: str) -> tuple[str, str]:
    option, _, listed = text.partition("=")
    if not listed.strip():
        raise ValueError(f"must be OPTION=VALUES, as in guidance=1,3,5 or seed=1..4, not {text!r}")
    return option, listed


def _axis(option: str, listed: Any, folder: Path) -> Axis:
    readers = {name: one.read for name, one in declared(Request).items()}
    readers = {"prompt": values.text, "lora": values.text} | readers
    if option not in readers:
        raise ValueError(f"cannot vary {option}. These can vary: {', '.join(readers)}.")
    if not isinstance(listed, list):
        listed = next(csv.reader([str(listed).replace("\n", " ")], skipinitialspace=True), [])
    texts = ["" if one is None else str(one).strip() for one in listed]
    if readers[option] is not values.text:
        texts = list(itertools.islice(_with_ranges(texts), MAX_COMBINATIONS + 1))
    adapters: list[tuple[str, VariedAdapter | None]] = []
    try:
        if option == "lora":
            adapters = read_varied(texts, folder)
            texts = [label for label, _ in adapters]
        parsed = [readers[option](one) for one in texts]
    except ValueError as error:
        raise ValueError(f"{option} {error}") from None
    if not parsed or len(set(parsed)) < len(parsed):
        raise ValueError(f"{option} needs one or more values, each given once")
    return Axis(option, tuple(texts), dict(adapters))


def _with_ranges(texts: list[str]) -> Iterator[str]:
    for text in texts:
        if ends := _RANGE.fullmatch(text):
            first, last = int(ends[1]), int(ends[2])
            step = 1 if first <= last else -1
            yield from map(str, range(first, last + step, step))
        else:
            yield text
