"""Option values, read from typed values or from text. A reader raises ValueError with the cause."""

import contextlib
import math
import numbers
import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from emu_gen.errors import OptionError

Reader = Callable[[Any], Any]

_LARGEST_LONE_RATIO = 16  # 256 by 16 codes, the longest picture that has the usual area


def shown(value: Any) -> str:
    """A value as a message quotes it, cut short if it is long."""
    whole = re.sub(r"\n\s*", " ", repr(value))  # An array has several lines.
    return whole if len(whole) <= 60 else f"{whole[:57]}..."


def whole(low: int, high: int | None = None) -> Reader:
    wanted = f"from {low} to {high}" if high is not None else f"of {low} or more"

    def read(value: Any) -> int:
        if isinstance(value, str) and (
            found := re.fullmatch(r"\s*([+-]?\d{1,30})([.,]0{0,2})?\s*", value)
        ):
            value = int(found[1])  # spreadsheets save 7 as 7.0
        elif isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
            # A larger float has lost its last digits, and would be another seed.
            value = (
                int(number) if abs(number := float(value)) < 2**53 and number % 1 == 0 else value
            )
        is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        if not is_whole or value < low or (high is not None and value > high):
            raise ValueError(f"must be a whole number {wanted}, not {shown(value)}")
        return int(value)

    return read


def real(low: float, high: float, *, above: bool = False) -> Reader:
    wanted = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"

    def read(value: Any) -> float:
        number = _to_float(value)
        if not low <= number <= high or (above and number == low):
            raise ValueError(f"must be a number {wanted}, not {shown(value)}")
        return number

    return read


def _to_float(value: Any) -> float:
    """NaN for anything that is no number, which fails every range check."""
    try:
        if isinstance(value, str):
            return math.nan if "_" in value else float(value.replace(",", "."))  # a decimal comma
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def one_of(choices: Collection[str]) -> Reader:
    def read(value: Any) -> str:
        name = str(value).strip().lower()
        if name not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}, not {shown(value)}")
        return name

    return read


def switch(value: Any) -> bool:
    name = str(value).strip().lower()
    if name not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"must be true or false, not {shown(value)}")
    return name in ("true", "yes", "on", "1")


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"must be text, not {shown(value)}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError("holds bytes that are not UTF-8 text") from None
    return value


def encoding(value: Any) -> str:
    try:
        "a".encode(name := text(value).strip())
    except (LookupError, ValueError):
        raise ValueError(
            f"must be a text encoding, such as utf-8, cp1252 or gbk, not {shown(value)}"
        ) from None
    return name


def path(value: str | os.PathLike[str]) -> Path:
    # Path.expanduser raises on a name such as `~draft.png`, which is an ordinary file.
    return Path(os.path.expanduser(value))  # noqa: PTH111


def named_path(value: Any) -> Path:
    """Refuses an empty path, as from an unset shell variable, which would mean this folder."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError(f"must be a path, not {shown(value)}")
    return path(value)


def _parts(value: Any, separators: str) -> list[Any]:
    if isinstance(value, str):
        return re.split(f"[{separators}]", value)
    return list(value) if isinstance(value, Sequence) and not isinstance(value, bytes) else [value]


def size(value: Any) -> tuple[int, int]:
    """Pixels, width first."""
    sides = _parts(value, "xX×*")
    try:
        width, height = (whole(1, 10**9)(side) for side in sides)
    except ValueError:
        raise ValueError(f"must be WIDTHxHEIGHT, such as 1024x768, not {shown(value)}") from None
    return width, height


def area(value: Any) -> int:
    """Pixels in all, also as `1024x1024` or `1024^2`."""
    if isinstance(value, str):
        if squared := re.fullmatch(r"\s*(\d{1,9})\s*(²|\^2|\*\*2)\s*", value):
            value = int(squared[1]) ** 2
        elif re.search(r"[xX×*]", value):
            value = math.prod(size(value))
    return int(whole(1, 10**18)(value))


def aspect(value: Any) -> float | str:
    """Width / height, or "auto"."""
    word = value.strip().lower() if isinstance(value, str) else ""
    if word in ("auto", "default"):
        return "auto" if word == "auto" else 4 / 3  # BAAI's configs say "default"
    # 1,78 and 0,5 have a decimal comma. 16,9 and 3,2 could be either.
    pair = re.fullmatch(r"(\d{1,9})\s*,\s*(\d{1,9})", word)
    if pair and not re.fullmatch(r"0,\d+|\d+,0\d*|[1-3],\d\d+", word):
        raise ValueError(
            f"must be {pair[1]}:{pair[2]} or {pair[1]}.{pair[2]}: {word} can be either"
        )
    parts = _parts(value, ":/xX×*：") or [0]
    width, height, *rest = [_to_float(part) for part in parts] + [1.0]
    if len(rest) > 1 or not (width > 0 and height > 0 and 1e-6 < width / height < 1e6):
        raise ValueError(
            f"must be WIDTH:HEIGHT, such as 16:9, a number, or auto, not {shown(value)}"
        )
    # A float has passed through here already, perhaps as 20:1, or was computed.
    if len(parts) == 1 and width > _LARGEST_LONE_RATIO and not isinstance(value, float):
        raise ValueError(
            f"must be a shape, such as 16:9, and {width:g} looks like pixels. Give those as a "
            f"size, such as {width:.0f}x{width:.0f}. For a long strip, write {width:g}:1."
        )
    return width / height


def extension(value: Any) -> tuple[int, ...] | str:
    """Pixels to add at the left, top, right and bottom, or a shape to reach, as `W:H`."""
    with contextlib.suppress(ValueError):
        if isinstance(value, str) and ":" in value:
            aspect(value)
            return ":".join(f"{_to_float(side):g}" for side in value.split(":"))
        sides = tuple(whole(0, 10**6)(side) for side in _parts(value, ","))
        if len(sides) == 4 and any(sides):
            return sides
    raise ValueError(
        "must be the pixels to add as LEFT,TOP,RIGHT,BOTTOM, such as 200,0,200,0, or a shape, "
        f"such as 16:9, not {shown(value)}"
    )


def read_value(name: str, value: Any, read: Reader) -> Any:
    try:
        return read(value)
    except ValueError as error:
        raise OptionError(name, str(error)) from None
