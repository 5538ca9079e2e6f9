"""One caller's answers, as the event loop sees them while another thread makes them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from emu_gen.pipeline import Done, Event, Failed, Plan
from emu_gen.server.previews import Partial


class Key(NamedTuple):
    order: "Order"
    number: int  # which of its answers


@dataclass(frozen=True)
class Started:
    """The answer has left the queue."""

    key: Hashable


Update: TypeAlias = Event | Started | Partial


@dataclass(frozen=True)
class Watch:
    """What a caller wants to hear before the end."""

    progress: bool = False  # text, rows and each picture
    partials: int = 0  # for each picture, whatever they cost
    previews: bool = False  # as many as the ration allows


@dataclass(eq=False)
class Order:
    """Made by `Worker.order`, on the event loop."""

    _start: Callable[["Order", Sequence[Plan]], None]
    watch: Watch = field(default_factory=Watch)
    preview_unread: bool = False  # a slow reader gets fewer previews, not a backlog of them
    stopped: bool = False
    _open: int = 0
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    _updates: "asyncio.Queue[Update | None]" = field(default_factory=asyncio.Queue)

    def start(self, plans: Sequence[Plan], watch: Watch) -> None:
        self.watch, self._open = watch, len(plans)
        self._start(self, plans)

    def post(self, update: Update | None) -> None:
        """From any thread."""
        with contextlib.suppress(RuntimeError):  # the loop has closed, and no one is left to tell
            self._loop.call_soon_threadsafe(self._updates.put_nowait, update)

    def stop(self) -> None:
        """Ends `updates` early."""
        self.stopped = True
        self.post(None)

    async def updates(self, quiet: float | None = None) -> AsyncIterator[Update | None]:
        """Until all answers are done. Raises the first failure. None marks `quiet` idle seconds."""
        while self._open and not self.stopped:
            try:
                async with asyncio.timeout(quiet):
                    update = await self._updates.get()
            except TimeoutError:
                update = None
            if isinstance(update, Failed):
                raise update.error
            self._open -= isinstance(update, Done)
            yield update
            if isinstance(update, Partial):
                self.preview_unread = False


def number(update: Update) -> int:
    assert isinstance(update.key, Key)
    return update.key.number
