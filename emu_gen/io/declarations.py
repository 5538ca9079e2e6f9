"""Options are declared once, as dataclass fields that carry their parser and their help.

Flags, config keys, batch columns and HTTP fields are all derived from these declarations.
"""

from dataclasses import field, fields
from typing import Any, NamedTuple

from emu_gen.io.values import Reader, read_value


class Declaration(NamedTuple):
    read: Reader
    metavar: str | None  # None makes the flag a switch, with a --no- form
    help: str
    pictures_only: bool  # an answer in text alone has no use for it
    repeats: bool  # the flag may be given several times, which makes a list


def option(
    read: Reader,
    metavar: str | None,
    help: str,
    *,
    pictures_only: bool = False,
    repeats: bool = False,
) -> Any:
    """A field that defaults to None. Any other default would change stored batches' digests."""
    declaration = Declaration(read, metavar, help, pictures_only, repeats)
    return field(default=None, metadata={"option": declaration})


def declared(owner: Any) -> dict[str, Declaration]:
    """The options of a dataclass or of one of its instances, by name."""
    return {one.name: one.metadata["option"] for one in fields(owner) if "option" in one.metadata}


def read_options(target: object) -> None:
    """Replaces each option of a frozen dataclass that is set by its checked value."""
    for name, declaration in declared(target).items():
        if (value := getattr(target, name)) is not None:
            object.__setattr__(target, name, read_value(name, value, declaration.read))
