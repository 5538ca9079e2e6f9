"""The channel between one HTTP request, on the event loop, and the engine's thread."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from emu_gen.pipeline import Done, Event, Failed, Plan
from emu_gen.server.previews import PartialImage


class AnswerKey(NamedTuple):
    """The key of an answer in the pipeline."""

    submission: "Submission"
    number: int  # from 0 to n - 1


@dataclass(frozen=True)
class AnswerStarted:
    """The answer has left the queue."""

    key: Hashable


@dataclass(frozen=True)
class NewTokens:
    key: Hashable
    ids: list[int]


Update: TypeAlias = Event | AnswerStarted | NewTokens | PartialImage


@dataclass(frozen=True)
class Subscription:
    """The updates that a caller wants before the result."""

    progress: bool = False  # text, rows and each picture
    partials: int = 0  # evenly spaced partial pictures for each picture, whatever they cost
    previews: bool = False  # as many partial pictures as the preview budget allows
    tokens: bool = False  # the generated ids, ahead of the events that they cause


@dataclass(eq=False)
class Submission:
    """The answers of one HTTP request. `EngineLoop.submission` makes it, on the event loop."""

    _reserve: Callable[["Submission", int], None]
    _enqueue: Callable[["Submission", Sequence[Plan]], None]
    subscription: Subscription = field(default_factory=Subscription)
    preview_unread: bool = False  # No new preview is made while the last one is still being sent.
    _unfinished: int = 0
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    _updates: "asyncio.Queue[Update]" = field(default_factory=asyncio.Queue)

    def reserve(self, count: int) -> None:
        """Takes places in the queue for `count` answers, or raises if there are none."""
        self._reserve(self, count)

    def start(self, plans: Sequence[Plan], subscription: Subscription) -> None:
        self.subscription, self._unfinished = subscription, len(plans)
        self._enqueue(self, plans)

    def post(self, update: Update) -> None:
        """Safe on any thread."""
        with contextlib.suppress(RuntimeError):  # The event loop has already closed.
            self._loop.call_soon_threadsafe(self._updates.put_nowait, update)

    async def updates(self, idle: float | None = None) -> AsyncIterator[Update | None]:
        """Yields updates until all answers are done, and None after `idle` seconds without one.

        Raises the first failure.
        """
        update: Update | None
        while self._unfinished:
            try:
                async with asyncio.timeout(idle):
                    update = await self._updates.get()
            except TimeoutError:
                update = None
            if isinstance(update, Failed):
                raise update.error
            self._unfinished -= isinstance(update, Done)
            yield update
            if isinstance(update, PartialImage):
                self.preview_unread = False


def answer_number(update: Update) -> int:
    assert isinstance(update.key, AnswerKey)
    return update.key.number
