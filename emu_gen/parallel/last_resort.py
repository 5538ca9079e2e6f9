"""Ending the process when a rank has failed and no exception can do it. Loads no torch."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from emu_gen.errors import EmuError, InputError
from emu_gen.io.terminal import printable

GRACE = 5.0  # seconds

_in_command = False


@contextmanager
def for_a_command() -> Iterator[None]:
    """A command also ends if it is busy elsewhere, such as with a download or a compile."""
    global _in_command
    _in_command = True
    try:
        yield
    finally:
        _in_command = False


def arm(failure: EmuError, is_stuck: Callable[[], bool]) -> threading.Timer:
    """`is_stuck`: a thread is still inside a collective, which nothing else will end."""

    def end() -> None:
        if _in_command or is_stuck():
            print(f"emu-gen: {printable(str(failure))}", file=sys.stderr, flush=True)
            os._exit(2 if isinstance(failure, InputError) else 1)

    timer = threading.Timer(GRACE, end)
    timer.daemon = True
    timer.start()
    return timer
