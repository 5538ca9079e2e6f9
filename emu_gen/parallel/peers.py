"""The other ranks as rank 0 sees them, and starting them on this machine. Loads no torch."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from emu_gen.parallel.link import END_OF_GROUP, Link


@dataclass(frozen=True, eq=False)
class Peer:
    rank: int
    host: str
    link: Link
    process: subprocess.Popen[bytes] | None = None  # None where torchrun started it
    results: SimpleQueue[Any] = field(default_factory=SimpleQueue)

    def __str__(self) -> str:
        return f"rank {self.rank} on {self.host}"

    def describe_exit(self) -> str:
        """Why the rank is gone. Call it once the link has closed."""
        code = None
        if self.process is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = self.process.wait(1)
        if code is None:
            return f"{self} has died, or cannot be reached"
        if code == -signal.SIGKILL:
            return f"{self} was killed, perhaps for want of host memory"
        if code < 0:
            return f"{self} died of signal {-code} ({signal.strsignal(-code)})"
        return f"{self} exited with status {code}"

    def stop(self, in_step: bool = False) -> None:
        """A subprocess is killed. A rank of torchrun exits, or if `in_step` leaves the group."""
        if self.process is None:
            if in_step:
                self.link.send_frame(END_OF_GROUP)
            self.link.shut_down()
            return
        # Kill the whole process group first. If the rank saw the link close, it would exit by
        # itself and leave its compiler processes running.
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.link.shut_down()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a GPU's driver may delay the exit
            self.process.wait(3)


def start_peer(rank: int) -> Peer:
    """Unlike multiprocessing, this does not import the caller's script a second time."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "emu_gen.parallel.follower", str(theirs.fileno())],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=2,  # standard output is for rank 0's results alone
            start_new_session=True,  # so that Ctrl-C reaches rank 0 alone
        )
    return Peer(rank, socket.gethostname(), Link(ours), process)
