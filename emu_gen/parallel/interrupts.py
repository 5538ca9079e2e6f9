"""Ctrl-C and SIGTERM during a pass that several ranks are running."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

TIMEOUT = 3.0  # seconds for the pass to end by itself
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class SignalGuard:
    """Delays the signals' handlers until the pass ends, so that the ranks stay in step.

    Python runs no handler while its main thread waits in a collective. So another thread learns of
    the signal through the wake-up socket, and calls `on_timeout` if the pass does not end.
    """

    def __init__(self, on_timeout: Callable[[], None]) -> None:
        reader, self._wake_up = socket.socketpair()
        self._wake_up.setblocking(False)
        self._pass_ended = threading.Event()
        threading.Thread(target=self._watch, args=(reader, on_timeout), daemon=True).start()

    def close(self) -> None:
        self._wake_up.close()

    def _watch(self, reader: socket.socket, on_timeout: Callable[[], None]) -> None:
        with reader:
            while numbers := reader.recv(64):
                if any(one in numbers for one in _SIGNALS) and not self._pass_ended.wait(TIMEOUT):
                    on_timeout()

    @contextmanager
    def delaying(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield  # handlers run on the main thread, so they cannot interrupt this pass
            return
        caught: list[int] = []
        with ExitStack() as after:  # its callbacks run last to first
            after.callback(lambda: signal.raise_signal(caught[0]) if caught else None)
            for one in _SIGNALS:
                if callable(handler := signal.getsignal(one)):
                    after.callback(signal.signal, one, handler)
                    signal.signal(one, lambda number, _: caught.append(number))
            self._pass_ended = threading.Event()
            after.callback(self._pass_ended.set)
            if (other := signal.set_wakeup_fd(self._wake_up.fileno())) != -1:
                signal.set_wakeup_fd(other)  # an event loop's, which must not miss a signal
            after.callback(signal.set_wakeup_fd, other)
            yield
