"""The other ranks as rank 0 sees them, and starting them on this machine. Loads no torch."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass

from emu_gen.parallel.link import Link


@dataclass(frozen=True, eq=False)
class Peer:
    rank: int
    host: str
    link: Link
    process: subprocess.Popen[bytes] | None = None  # None where torchrun started it

    def __str__(self) -> str:
        return f"rank {self.rank} on {self.host}"

    def obituary(self) -> str:
        """What became of it, once its link has closed."""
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

    def end(self) -> None:
        """A rank keeps nothing that is worth waiting for."""
        # Killed first: at a cut link it would exit by itself, and leave its compilers running.
        if self.process is not None and self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.link.cut()
        if self.process is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):  # a GPU's driver may be slow
                self.process.wait(3)


def start_peer(rank: int) -> Peer:
    """A plain subprocess, so the caller's script is not imported again and needs no guard."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "emu_gen.parallel.follower", str(theirs.fileno())],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=2,  # standard output belongs to rank 0's answer
            start_new_session=True,  # Ctrl-C reaches rank 0 alone, which decides what follows
        )
    return Peer(rank, socket.gethostname(), Link(ours), process)
