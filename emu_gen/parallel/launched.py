"""Under torchrun the ranks exist already, perhaps on other nodes, and meet through its store."""

import atexit
import contextlib
import hmac
import json
import os
import secrets
import signal
import socket
import sys
from datetime import timedelta
from functools import cache
from typing import NoReturn

import torch.distributed as dist

from emu_gen.errors import EmuError
from emu_gen.io import torchrun
from emu_gen.parallel.follower import follow
from emu_gen.parallel.link import Link
from emu_gen.parallel.peers import Peer

_LOOPBACK = "127.0.0.1"
_PATIENCE = timedelta(minutes=5)  # for a process on another node to get through its imports
_TOKEN_BYTES = 32


def take_part(ranks: int) -> None:
    """Returns on the first rank of each group. The others follow it until it exits."""
    launch = torchrun.launch()
    if launch is None or ranks == 1:
        return
    if launch.rank % ranks:
        _follow_until_done(launch, ranks)
    _promise_to_dismiss(ranks)


@cache
def store(ranks: int) -> dist.Store:
    """The part of torchrun's store that belongs to this group, in this attempt."""
    launch = torchrun.launch()
    assert launch is not None
    name = f"emu-gen/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{launch.replica(ranks)}"
    try:
        shared, _, _ = next(dist.rendezvous("env://", timeout=_PATIENCE))
    except (dist.DistError, ValueError) as error:
        raise EmuError(f"torchrun's store cannot be reached: {error}") from None
    return dist.PrefixStore(name, shared)


@cache
def _promise_to_dismiss(ranks: int) -> None:
    """Also when no model is ever loaded, as for bad input or a batch that is already done."""
    shared = store(ranks)

    @atexit.register
    def dismiss() -> None:
        with contextlib.suppress(dist.DistError):
            shared.set("done", "")


def connect(rank: int, ranks: int) -> Peer:
    try:
        host, address, port, token = json.loads(store(ranks).get(f"address/{rank}"))
    except dist.DistError:
        raise EmuError(
            f"rank {rank} has not appeared. Run the same command on every node."
        ) from None
    try:
        connected = socket.create_connection((address, port), timeout=20)
        connected.sendall(bytes.fromhex(token))
    except OSError as error:
        raise EmuError(
            f"rank {rank} on {host} cannot be reached at {address}:{port} ({error}). The nodes "
            "must be able to connect to each other on any port."
        ) from None
    return Peer(rank, host, _link(connected))


def _follow_until_done(launch: torchrun.Launch, ranks: int) -> NoReturn:
    rank, shared = launch.rank % ranks, store(ranks)
    with contextlib.suppress(ValueError):  # off the main thread
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # torchrun passes it to rank 0 too
    family, address = (socket.AF_INET, _LOOPBACK) if launch.local_rank >= rank else _own_address()
    token = secrets.token_bytes(_TOKEN_BYTES)  # orders are pickles, so only rank 0 may send them
    with socket.create_server((address, 0), family=family) as server:
        server.settimeout(0.2)
        place = [socket.gethostname(), address, server.getsockname()[1], token.hex()]
        shared.set(f"address/{rank}", json.dumps(place))
        with contextlib.suppress(dist.DistError):  # the store goes with the first node
            while not shared.check(["done"]):
                if (connected := _accept(server, token)) is not None:
                    follow(_link(connected))
    sys.stdout.flush()
    os._exit(0)  # so that no `finally` of the caller's writes anything


def _accept(server: socket.socket, token: bytes) -> socket.socket | None:
    try:
        connected, _ = server.accept()
    except OSError:
        return None
    connected.settimeout(5)
    with contextlib.suppress(OSError), connected.makefile("rb", buffering=0) as stream:
        given = b""
        while len(given) < len(token) and (more := stream.read(len(token) - len(given))):
            given += more
        if hmac.compare_digest(given, token):
            return connected
    connected.close()
    return None


def _own_address() -> tuple[socket.AddressFamily, str]:
    """On the network that leads to the first node. Connecting a UDP socket sends nothing."""
    family, kind, _, _, master = socket.getaddrinfo(
        os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], type=socket.SOCK_DGRAM
    )[0]
    with socket.socket(family, kind) as probe:
        probe.connect(master)
        return family, probe.getsockname()[0]


def _link(connected: socket.socket) -> Link:
    """A node that loses power closes nothing, so ten seconds of silence count as its end."""
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"NODELAY": 1, "KEEPIDLE": 2, "KEEPINTVL": 2, "KEEPCNT": 4, "USER_TIMEOUT": 10_000}
    for name, value in options.items():
        if hasattr(socket, f"TCP_{name}"):
            connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)
    return Link(connected)
