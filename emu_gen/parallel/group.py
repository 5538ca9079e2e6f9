"""Rank 0's hold on the other ranks: it has them take each step with it, and ends them all if one
fails."""

import atexit
import itertools
import logging
import os
import pickle
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from queue import SimpleQueue
from typing import Any, ClassVar, NoReturn, TypeVar

import torch.distributed as dist

from emu_gen.errors import EmuError, InputError, OptionError, OutOfMemoryError
from emu_gen.io import torchrun
from emu_gen.model.placement import Placement
from emu_gen.parallel import collectives, last_resort, launched
from emu_gen.parallel.interrupts import Interrupts
from emu_gen.parallel.link import GOODBYE, Fault, Note, Reply
from emu_gen.parallel.peers import Peer, start_peer
from emu_gen.parallel.rank import Rank
from vq_decoder.compiling import first_line
from vq_decoder.memory import is_out_of_memory

log = logging.getLogger("emu_gen")

Value = TypeVar("Value")
_joins = itertools.count()


class Group:
    """A step is a function of a `Rank`, which the others find by its import path.

    An exception in a step, on any rank, leaves the ranks out of step and so ends the group.
    """

    _open: ClassVar["Group | None"] = None

    def __init__(self, placement: Placement) -> None:
        _check_free()
        launched.take_part(placement.ranks)
        self.failure: EmuError | None = None
        self.advice: Callable[[], str] = lambda: ""  # for when memory runs out
        self.peers: dict[Peer, SimpleQueue[Reply | None]] = {}
        self.rank = Rank(0, placement)
        self._lock, self._failed = threading.RLock(), threading.Event()
        self._closed = self._exchanging = False
        self._last_resort: threading.Timer | None = None
        self._notes: set[str] = set()
        self._interrupts = Interrupts(lambda: self._fail(EmuError("interrupted")))
        self.rank.check = self.check
        Group._open = self
        atexit.register(self.close)
        launch = torchrun.launch()
        with self.closed_on_error():
            for index in range(1, placement.ranks):
                peer = launched.connect(index, placement.ranks) if launch else start_peer(index)
                replies: SimpleQueue[Reply | None] = SimpleQueue()
                self.peers[peer] = replies
                threading.Thread(target=self._listen, args=(peer, replies), daemon=True).start()
                peer.link.send(Rank(index, placement))
            index = placement.device.index or 0
            self.ask(Rank.take_place, index - (launch.local_rank if launch else 0))

    @contextmanager
    def closed_on_error(self) -> Iterator["Group"]:
        try:
            yield self
        except BaseException:
            self.close()
            raise

    def join(self) -> None:
        """Connects the devices. Until then, steps cannot use collectives."""
        if (launch := torchrun.launch()) is not None:
            one_node = launch.local_rank + self.rank.placement.ranks <= launch.local_size
            self.ask(Rank.join, f"join/{next(_joins)}", one_node, exchanges=True)
            return
        # A file, where a TCP store would listen on every interface. It is not read again.
        with tempfile.TemporaryDirectory(prefix="emu-gen-") as folder:
            self.ask(Rank.join, str(Path(folder, "store")), True, exchanges=True)

    def ask(
        self, step: Callable[..., Value], *arguments: Any, exchanges: bool = False
    ) -> list[Value]:
        """Each rank's result. `exchanges`: a short step that waits in collectives."""
        with self._stepping(step, arguments, True, exchanges):
            values = [step(self.rank, *arguments)]
            for replies in self.peers.values():
                reply = replies.get()
                self.check()
                assert reply is not None
                values.append(reply.value)
        return values

    def lead(self, step: Callable[..., Value], *arguments: Any) -> Value:
        """Rank 0's result, with no wait for the others' replies."""
        with self._stepping(step, arguments, False, True):
            return step(self.rank, *arguments)

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure.with_traceback(None)
        if self._closed:
            raise EmuError("the ranks have been closed")

    @contextmanager
    def _stepping(
        self, step: Callable[..., Any], arguments: tuple[Any, ...], reply: bool, exchanges: bool
    ) -> Iterator[None]:
        self.check()
        frame = pickle.dumps((step, arguments, reply))
        with self._interrupts.held() if exchanges else nullcontext():
            self._exchanging = exchanges
            try:
                for peer in self.peers:
                    peer.link.send_frame(frame)
                yield
                self.check()  # an aborted collective returns, with wrong numbers
            except BaseException as error:
                self._give_up(error)
            finally:
                self._exchanging = False

    def _give_up(self, error: BaseException) -> NoReturn:
        if is_out_of_memory(error):
            self._fail(self._named(error, f"rank 0 on {socket.gethostname()}"))
        elif isinstance(error, Exception) and not isinstance(error, EmuError):
            self._failed.wait(1)  # a broken collective may be the first sign of a dead rank
        if self.failure is not None and isinstance(error, Exception):
            raise self.failure from None
        cause = type(error).__name__
        self._fail(error if isinstance(error, EmuError) else EmuError(f"{cause} ended the ranks"))
        raise error

    def _listen(self, peer: Peer, replies: SimpleQueue[Reply | None]) -> None:
        for frame in peer.link.frames():
            try:
                message = pickle.loads(frame)
            except Exception as error:  # of any class. Without this thread, rank 0 would wait
                message = Fault(EmuError(f"its reply is unreadable ({first_line(error)})"))
            if isinstance(message, Fault):
                self._fail(self._named(message.error, str(peer)))
            elif not isinstance(message, Note):
                replies.put(message)
            elif message.text not in self._notes:
                self._notes.add(message.text)
                log.log(message.level, "%s", message.text)
        if not (self._closed or self.failure):
            self._fail(EmuError(f"{peer.obituary()}. The other ranks are stopped."))
        replies.put(None)

    def _named(self, error: BaseException, where: str) -> EmuError:
        if is_out_of_memory(error):
            return OutOfMemoryError(f"{where} ran out of memory. {self.advice()}".strip())
        named = (InputError if isinstance(error, InputError) else EmuError)(f"{where}: {error}")
        named.__notes__ = getattr(error, "__notes__", [])  # the traceback on that rank
        return named

    def _fail(self, error: EmuError) -> None:
        """From any thread. The first cause is the one that is reported."""
        with self._lock:
            if self.failure is not None or self._closed:
                return
            self.failure = error
            self._last_resort = last_resort.arm(error, lambda: self._exchanging)
        self._failed.set()
        threading.Thread(target=collectives.abort, daemon=True).start()
        for peer in list(self.peers):
            peer.end()

    def close(self) -> None:
        """From any thread. Under torchrun, the others then wait for the next group or the exit."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        atexit.unregister(self.close)
        if self._last_resort is not None:
            self._last_resort.cancel()
        for peer in self.peers:
            if peer.process is None and self.failure is None and not self._exchanging:
                peer.link.send_frame(GOODBYE)
            peer.end()
        self._interrupts.close()
        self.rank.leave()
        Group._open = None


def _check_free() -> None:
    if not dist.is_available() or os.name != "posix":
        raise OptionError("tensor_parallel", "needs torch.distributed, on Linux or macOS")
    if Group._open is not None:
        raise EmuError("this process already runs a tensor-parallel model. Close that one first.")
    if dist.is_initialized():
        raise EmuError(
            "tensor parallelism needs torch.distributed's default group for itself. Do not call "
            "init_process_group first."
        )
