"""The two ways in which ranks start. Either way, rank 0 gets a `Peer` for each other rank, and all
of them get a store in which `torch.distributed` can meet."""

import atexit
import contextlib
import itertools
import json
import os
import secrets
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist

from emu_gen.errors import EmuError
from emu_gen.io import torchrun
from emu_gen.parallel.follower import follow
from emu_gen.parallel.link import Link
from emu_gen.parallel.peers import Peer, start_peer

_STORE_TIMEOUT = timedelta(minutes=5)  # a process on another node may be slow to import torch


class LocalLauncher:
    """Rank 0 starts the other ranks as its subprocesses."""

    one_node = True

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks

    def local_rank(self, rank: int) -> int:
        return rank

    def connect(self, rank: int) -> Peer:
        return start_peer(rank)

    @contextlib.contextmanager
    def new_store(self) -> Iterator[str]:
        """A name for `open_store`. It is a file, since a TCP store listens on every interface."""
        with tempfile.TemporaryDirectory(prefix="emu-gen-") as folder:
            yield str(Path(folder, "store"))

    def open_store(self, name: str) -> dist.Store:
        return dist.FileStore(name, self._ranks)


class TorchrunLauncher:
    """torchrun has started every rank, perhaps on several nodes.

    Each rank above 0 listens on a port, which it publishes in torchrun's store. It serves one
    `Group` after another, until rank 0 exits.
    """

    def __init__(self, launch: torchrun.Launch, ranks: int) -> None:
        self.rank = launch.rank % ranks
        self.one_node = 0 <= launch.local_rank - self.rank <= launch.local_size - ranks
        self._launch, self._store_numbers = launch, itertools.count()
        attempt, (replica, _) = os.environ.get("TORCHELASTIC_RESTART_COUNT"), launch.replica(ranks)
        try:
            store, _, _ = next(dist.rendezvous("env://", timeout=_STORE_TIMEOUT))
        except (dist.DistError, ValueError) as error:
            raise EmuError(f"torchrun's store cannot be reached: {error}") from None
        self._store = dist.PrefixStore(f"emu-gen/{attempt}/{replica}", store)
        if self.rank == 0:  # also if no model is ever loaded, as for a batch that is already done
            atexit.register(self._release_followers)

    def local_rank(self, rank: int) -> int:
        return self._launch.local_rank

    def connect(self, rank: int) -> Peer:
        try:
            host, address, port, token = json.loads(self._store.get(f"address/{rank}"))
        except dist.DistError:
            raise EmuError(
                f"rank {rank} has not appeared. Run the same command on every node."
            ) from None
        try:
            connected = socket.create_connection((address, port), timeout=20)
            connected.sendall(token.encode())
        except OSError as error:
            raise EmuError(
                f"rank {rank} on {host} cannot be reached at {address}:{port} ({error}). The nodes "
                "must be able to connect to each other on any port."
            ) from None
        return Peer(rank, host, Link(connected))

    @contextlib.contextmanager
    def new_store(self) -> Iterator[str]:
        yield f"group/{next(self._store_numbers)}"

    def open_store(self, name: str) -> dist.Store:
        return dist.PrefixStore(name, self._store)

    def follow(self) -> NoReturn:
        with contextlib.suppress(ValueError):  # raised off the main thread
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # rank 0 gets it too, and handles it
        beside_rank_0 = self._launch.local_rank >= self.rank
        family, address = (socket.AF_INET, "127.0.0.1") if beside_rank_0 else _own_address()
        token = secrets.token_hex(32)  # steps are pickles, so only rank 0 may send them
        with socket.create_server((address, 0), family=family) as server:
            server.settimeout(0.2)
            published = [socket.gethostname(), address, server.getsockname()[1], token]
            self._store.set(f"address/{self.rank}", json.dumps(published))
            with contextlib.suppress(dist.DistError):  # the store ends with the first node
                while not self._store.check(["done"]):
                    if link := Link.accept(server, token):
                        follow(link)
        sys.stdout.flush()
        os._exit(0)  # skips the caller's `finally` blocks, which might write files

    def _release_followers(self) -> None:
        with contextlib.suppress(dist.DistError):
            self._store.set("done", "")


@cache
def launcher(ranks: int) -> LocalLauncher | TorchrunLauncher:
    launch = torchrun.launch()
    return TorchrunLauncher(launch, ranks) if launch and ranks > 1 else LocalLauncher(ranks)


def follow_unless_rank_0(ranks: int) -> None:
    """Under torchrun, this returns on the first rank of each group alone."""
    chosen = launcher(ranks)
    if isinstance(chosen, TorchrunLauncher) and chosen.rank:
        chosen.follow()


def _own_address() -> tuple[socket.AddressFamily, str]:
    """This node's address on the route to the first node. Connecting by UDP sends nothing."""
    family, kind, _, _, master = socket.getaddrinfo(
        os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], type=socket.SOCK_DGRAM
    )[0]
    with socket.socket(family, kind) as probe:
        probe.connect(master)
        return family, probe.getsockname()[0]
