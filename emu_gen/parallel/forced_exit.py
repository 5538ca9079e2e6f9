"""Exits the process when a rank has failed and no exception can be raised. Loads no torch."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from emu_gen.errors import EmuError
from emu_gen.io.terminal import print_error

DELAY = 5.0  # seconds

_always = False


@contextmanager
def always() -> Iterator[None]:
    """For commands, which should also exit while they are busy downloading or compiling."""
    global _always
    _always = True
    try:
        yield
    finally:
        _always = False


def schedule(failure: EmuError, in_collective: Callable[[], bool]) -> threading.Timer:
    """Exits after `DELAY` if a thread is still in a collective, which nothing can interrupt."""

    def exit_if_stuck() -> None:
        if _always or in_collective():
            print_error(failure.message)
            os._exit(failure.exit_code)

    timer = threading.Timer(DELAY, exit_if_stuck)
    timer.daemon = True
    timer.start()
    return timer
