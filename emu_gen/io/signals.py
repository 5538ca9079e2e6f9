"""Stopping a command. SIGTERM, which Slurm and Docker send, is handled as Ctrl-C is."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType


@dataclass
class Stop:
    """The signal that a KeyboardInterrupt stands for."""

    number: int = signal.SIGINT

    @property
    def exit_code(self) -> int:
        return 128 + self.number


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def sigterm_as_interrupt() -> Iterator[Stop]:
    """Within the block, the first SIGTERM raises KeyboardInterrupt.

    Later ones are ignored, so that they cannot cut the saving short: launchers often signal both
    the process and its group. Ctrl-Break counts as SIGTERM, which nothing can send on Windows.
    """
    stop = Stop()

    def terminate(number: int, frame: FrameType | None) -> None:
        if stop.number != number:
            stop.number = number
            raise KeyboardInterrupt

    if not _on_main_thread():
        yield stop
        return
    before = {signal.SIGTERM: signal.signal(signal.SIGTERM, terminate)}
    if sys.platform == "win32":
        before[signal.SIGBREAK] = signal.signal(
            signal.SIGBREAK, lambda *_: signal.raise_signal(signal.SIGTERM)
        )
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def deferring_interrupts() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM take effect at the end of the block, so that files are saved whole.

    A second Ctrl-C takes effect at once, for a write that hangs. Yields the signals so far.
    """
    caught: list[int] = []
    if not _on_main_thread():
        yield caught
        return

    def defer(number: int, frame: FrameType | None) -> None:
        if caught and number == signal.SIGINT:
            raise KeyboardInterrupt
        caught.append(number)

    before = {number: signal.signal(number, defer) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if caught:
        signal.raise_signal(caught[0])
