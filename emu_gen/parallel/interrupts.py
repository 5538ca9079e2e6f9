"""Ctrl-C during a pass that several ranks are running."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

PATIENCE = 3.0  # seconds for the pass to end by itself


class Interrupts:
    """Holds Ctrl-C back until the pass ends, so that the ranks stay in step and can go on.

    Python runs no handler while its main thread waits in a collective. So a thread hears of the
    signal through the wake-up socket, and calls `on_stuck` if the pass does not end.
    """

    def __init__(self, on_stuck: Callable[[], None]) -> None:
        heard, self._wake_up = socket.socketpair()
        self._wake_up.setblocking(False)
        self._ended = threading.Event()
        threading.Thread(target=self._watch, args=(heard, on_stuck), daemon=True).start()

    def close(self) -> None:
        self._wake_up.close()

    def _watch(self, heard: socket.socket, on_stuck: Callable[[], None]) -> None:
        with heard:
            while numbers := heard.recv(64):
                asked_to_stop = signal.SIGINT in numbers or signal.SIGTERM in numbers
                if asked_to_stop and not self._ended.wait(PATIENCE):
                    on_stuck()

    @contextmanager
    def held(self) -> Iterator[None]:
        handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(handler):
            yield
            return
        caught: list[FrameType | None] = []
        signal.signal(signal.SIGINT, lambda _, frame: caught.append(frame))
        self._ended = ended = threading.Event()
        if (other := signal.set_wakeup_fd(self._wake_up.fileno())) != -1:
            signal.set_wakeup_fd(other)  # an event loop's, which must not miss a signal
        try:
            yield
        finally:
            ended.set()
            signal.set_wakeup_fd(other)
            signal.signal(signal.SIGINT, handler)
            if caught:
                handler(signal.SIGINT, caught[0])
