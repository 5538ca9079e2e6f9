"""Options that would make something fit in memory, as data. Loads no torch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

from emu_gen.errors import DoesNotFitError
from emu_gen.messages import Message, Option, as_flag

Changes: TypeAlias = Mapping[str, Any]  # options to set, by their names in Python


class Remedy(NamedTuple):
    changes: Changes  # empty where it fits as it is
    total: int  # the bytes that are then needed

    @property
    def options(self) -> Message:
        return as_options(self.changes)

    def to_json(self) -> dict[str, Any]:
        """For a command's report."""
        return {"options": self.options.render(as_flag), "total": self.total}


class ModelDoesNotFitError(DoesNotFitError):
    """`remedy` is the one that the message offers."""

    remedy: Remedy | None = None


def as_options(changes: Changes) -> Message:
    return Message.joined(" ", (Option(name, value) for name, value in changes.items()))


def cumulative(*steps: Changes) -> Iterator[Changes]:
    """The first step, then the first two together, and so on."""
    return accumulate(steps, lambda before, step: {**before, **step})


def first_that_fits(
    candidates: Iterable[Changes], need: Callable[[Changes], int], room: int
) -> Remedy | None:
    """The first candidate that needs at most `room` bytes. Give the mildest first."""
    remedies = (Remedy(changes, need(changes)) for changes in candidates)
    return next((remedy for remedy in remedies if remedy.total <= room), None)
