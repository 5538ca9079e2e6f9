"""Options are declared once, as dataclass fields that carry their parser, help and other names.

Flags, config keys, batch columns and HTTP fields are all derived from these declarations.
"""

from collections.abc import Mapping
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
    aliases: str = "",
    lookalikes: str = "",
) -> Any:
    """A field that defaults to None. Any other default would change stored batches' digests."""
    declaration = Declaration(read, metavar, help, pictures_only, repeats)
    return field(default=None, metadata={"option": declaration} | other_names(aliases, lookalikes))


def other_names(aliases: str = "", lookalikes: str = "") -> dict[str, Any]:
    """The metadata of a field that other tools name differently. Names are separated by spaces.

    An alias means just the same, and works wherever the option does. A lookalike may mean something
    else, so it is refused with advice.
    """
    return {"aliases": aliases.split(), "lookalikes": lookalikes.split()}


def declared(owner: Any) -> dict[str, Declaration]:
    """The options of a dataclass or of one of its instances, by name."""
    return {one.name: one.metadata["option"] for one in fields(owner) if "option" in one.metadata}


def aliases_of(*owners: type) -> dict[str, str]:
    """Our name for each alias that these dataclasses declare."""
    return _our_names("aliases", owners)


def lookalikes_of(*owners: type) -> dict[str, str]:
    """Our name for each lookalike that these dataclasses declare."""
    return _our_names("lookalikes", owners)


def _our_names(kind: str, owners: tuple[type, ...]) -> dict[str, str]:
    every = [one for owner in owners for one in fields(owner)]
    return {other: one.name for one in every for other in one.metadata.get(kind, ())}


def checked_options(owner: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The checked value of each of `owner`'s options that `given` sets."""
    return {
        name: read_value(name, given[name], declaration.read)
        for name, declaration in declared(owner).items()
        if given.get(name) is not None
    }


def read_options(target: object) -> None:
    """Replaces each option of a frozen dataclass that is set by its checked value."""
    for name, value in checked_options(target, vars(target)).items():
        object.__setattr__(target, name, value)
