"""The channel between one HTTP request, on the event loop, and the engine's thread."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from PIL.Image import Image

from emu_gen.pipeline import Done, Event, Failed, Plan, Progress


class AnswerKey(NamedTuple):
    """The key of an answer in the pipeline."""

    submission: "Submission"
    number: int  # from 0 to n - 1


@dataclass(frozen=True)
class AnswerQueued:
    """The answer has to wait for others."""

    key: Hashable


@dataclass(frozen=True)
class AnswerStarted:
    """The answer has left the queue."""

    key: Hashable


@dataclass(frozen=True)
class NewTokens:
    key: Hashable
    ids: list[int]


@dataclass(frozen=True)
class PartialImage:
    """What `Pipeline.preview` gave when the picture was as far as `at`."""

    key: Hashable
    at: Progress
    image: Image


Update: TypeAlias = Event | AnswerQueued | AnswerStarted | NewTokens | PartialImage


@dataclass(frozen=True)
class Subscription:
    """The updates that a caller wants before the result."""

    progress: bool = False  # text, rows and each picture
    partials: int = 0  # evenly spaced partial pictures for each picture, whatever they cost
    previews: bool = False  # as many partial pictures as the preview budget allows
    tokens: bool = False  # the generated ids, ahead of the events that they cause

    def includes(self, update: Update) -> bool:
        return self.progress or isinstance(update, Done | Failed | PartialImage)

    def partial_is_due(self, at: Progress, sent: int) -> bool:
        return sent < self.partials and at.done * (self.partials + 1) >= (sent + 1) * at.total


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
        """Takes room in the queue for `count` answers, or raises if there is none."""
        self._reserve(self, count)

    def start(self, plans: Sequence[Plan], subscription: Subscription) -> None:
        self.subscription, self._unfinished = subscription, len(plans)
        self._enqueue(self, plans)

    def post(self, update: Update) -> None:
        """Passes the update on if the caller wants it. Safe on any thread."""
        if not self.subscription.includes(update):
            return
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
