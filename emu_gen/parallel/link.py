"""The connection between rank 0 and another rank, on the host. Loads no torch.

Orders travel here and not through a collective, which would cost a pass a second GPU sync, and
would spin or time out while a server is idle. The kernel closes it when a process dies, however
that happens, which is how the other end finds out.
"""

import contextlib
import os
import pickle
import socket
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

GOODBYE = b""  # rank 0's last frame, when all is well


class Reply(NamedTuple):
    value: Any


class Note(NamedTuple):
    level: int
    text: str


class Fault(NamedTuple):
    error: BaseException


class Link:
    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(None)
        self._connection = Connection(connected.detach())
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        self.send_frame(pickle.dumps(message))

    def send_frame(self, frame: bytes) -> None:
        with self._sending, contextlib.suppress(OSError):  # whoever reads `frames` sees the end
            self._connection.send_bytes(frame)

    def frames(self) -> Iterator[bytes]:
        """Until either end has gone."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                yield self._connection.recv_bytes()

    def cut(self) -> None:
        """Unlike closing, this wakes the threads that wait at both ends."""
        with (
            contextlib.suppress(OSError),
            socket.socket(fileno=os.dup(self._connection.fileno())) as same,
        ):
            same.shutdown(socket.SHUT_RDWR)
