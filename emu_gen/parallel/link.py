"""The socket between rank 0 and another rank. Loads no torch.

Steps travel here and not through a collective, which would cost each pass a second GPU sync, and
would spin or time out while a server is idle. The kernel closes the socket however a process
dies, so the other end always finds out.
"""

import contextlib
import hmac
import os
import pickle
import socket
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

END_OF_GROUP = b""  # rank 0's last frame, if nothing has failed

# A node that loses power closes no socket. With these, ten seconds of silence count as a close.
_TCP_OPTIONS = {"NODELAY": 1, "KEEPIDLE": 2, "KEEPINTVL": 2, "KEEPCNT": 4, "USER_TIMEOUT": 10_000}


class StepResult(NamedTuple):
    value: Any


class LogLine(NamedTuple):
    level: int
    text: str


class Link:
    """Rank 0 sends steps. The other rank sends a `StepResult`, a `LogLine` or an exception."""

    def __init__(self, connected: socket.socket) -> None:
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _TCP_OPTIONS.items():
                if option := getattr(socket, f"TCP_{name}", None):
                    connected.setsockopt(socket.IPPROTO_TCP, option, value)
        connected.settimeout(None)
        self._connection = Connection(connected.detach())
        self._sending = threading.Lock()

    @classmethod
    def accept(cls, server: socket.socket, token: str) -> "Link | None":
        """None if nobody calls within the server's timeout, or the caller lacks the token."""
        with contextlib.suppress(OSError), server.accept()[0] as connected:
            connected.settimeout(5)
            if hmac.compare_digest(connected.recv(len(token)), token.encode()):
                return cls(connected)
        return None

    def send(self, message: object) -> None:
        self.send_frame(pickle.dumps(message))

    def send_frame(self, frame: bytes) -> None:
        with self._sending, contextlib.suppress(OSError):  # the reader of `frames` handles a close
            self._connection.send_bytes(frame)

    def frames(self) -> Iterator[bytes]:
        """Ends when either side shuts down or dies."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                yield self._connection.recv_bytes()

    def shut_down(self) -> None:
        """Unlike closing the socket, this wakes the threads that wait at both ends."""
        with (
            contextlib.suppress(OSError),
            socket.socket(fileno=os.dup(self._connection.fileno())) as same,
        ):
            same.shutdown(socket.SHUT_RDWR)
