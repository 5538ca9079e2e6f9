"""Text for users that refers to options, which each front end spells in its own way.

`Message("Use ", Option("dtype", "float32"), ".")` reads `Use --dtype float32.` in a command and
`Use dtype="float32".` in Python. Plain parts are never changed, so a user's own text is safe there.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Option:
    """A reference to an option by its name in Python, and to a value of it, if one is given."""

    name: str
    value: str | int | float | bool | None = None


Spelling: TypeAlias = Callable[[Option], str]
Part: TypeAlias = "str | Option | Message"


def as_argument(option: Option) -> str:
    """Python's spelling: `dtype="float32"`."""
    if option.name == "n":  # Only the commands and the server make several answers of one request.
        return "a request for each"
    if option.value is None:
        return option.name
    value = f'"{option.value}"' if isinstance(option.value, str) else option.value
    return f"{option.name}={value}"


def as_flag(option: Option) -> str:
    """The command's spelling: `--dtype float32`, `--no-offload`."""
    # The command takes one reference with each `--image`.
    name = "image" if option.name == "images" else option.name.replace("_", "-")
    if option.value is False:
        return f"--no-{name}"
    flag = f"-{name}" if len(name) == 1 else f"--{name}"
    return flag if option.value is None or option.value is True else f"{flag} {option.value}"


class Message(str):
    """Errors hold one, and a note is one. As a string, it is in Python's spelling."""

    parts: tuple[str | Option, ...]

    def __new__(cls, *given: Part) -> "Message":
        nested = (part.parts if isinstance(part, Message) else (part,) for part in given)
        parts = tuple(part for some in nested for part in some)
        message = super().__new__(cls, _render(parts, as_argument))
        message.parts = parts
        return message

    @classmethod
    def joined(cls, separator: str, parts: Iterable[Part]) -> "Message":
        return cls(*[piece for part in parts for piece in (separator, part)][1:])

    @classmethod
    def of_record(cls, record: logging.LogRecord) -> "Message":
        """What was logged. `getMessage` alone would lose the references to options."""
        return record.msg if isinstance(record.msg, Message) else cls(record.getMessage())

    def render(self, spell: Spelling) -> str:
        return _render(self.parts, spell)


def _render(parts: Iterable[str | Option], spell: Spelling) -> str:
    return "".join(part if isinstance(part, str) else spell(part) for part in parts)
