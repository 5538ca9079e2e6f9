"""Rank 0's side of tensor parallelism: runs each step on all ranks, and stops them on failure."""

import atexit
import logging
import pickle
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar, NoReturn, TypeVar

import torch.distributed as dist

from emu_gen.errors import EmuError, InputError, OptionError, OutOfMemoryError
from emu_gen.model.placement import Placement
from emu_gen.parallel import collectives, forced_exit, launch
from emu_gen.parallel.interrupts import SignalGuard
from emu_gen.parallel.link import LogLine, StepResult
from emu_gen.parallel.peers import Peer
from emu_gen.parallel.rank import Rank
from vq_decoder.compiling import first_line
from vq_decoder.memory import is_out_of_memory

log = logging.getLogger("emu_gen")

Value = TypeVar("Value")


class Group:
    """A step is a function that takes a `Rank`. The other ranks find it by its import path.

    An exception in a step, on any rank, leaves the ranks out of step and so ends the group.
    """

    _is_open: ClassVar[bool] = False

    def __init__(self, placement: Placement) -> None:
        _check_can_open()
        launch.follow_unless_rank_0(placement.ranks)
        self.failure: EmuError | None = None
        self.advice: Callable[[], str] = lambda: ""  # what to try when memory runs out
        self.peers: list[Peer] = []
        self.rank = Rank(0, placement)
        self.rank.check = self.check
        self._launcher = launch.launcher(placement.ranks)
        self._lock, self._failed = threading.RLock(), threading.Event()
        self._closed = self._in_collective = False
        self._exit_timer: threading.Timer | None = None
        self._logged: set[str] = set()
        self._signals = SignalGuard(lambda: self._fail(EmuError("interrupted")))
        Group._is_open = True
        atexit.register(self.close)
        with self.closed_on_error():
            for index in range(1, placement.ranks):
                self.peers.append(peer := self._launcher.connect(index))
                threading.Thread(target=self._read, args=(peer,), daemon=True).start()
                peer.link.send(Rank(index, placement))
            self.ask(Rank.take_card, (placement.device.index or 0) - self._launcher.local_rank(0))

    @contextmanager
    def closed_on_error(self) -> Iterator["Group"]:
        try:
            yield self
        except BaseException:
            self.close()
            raise

    def join(self) -> None:
        """Connects the devices. Until then, steps cannot use collectives."""
        with self._launcher.new_store() as name:
            self.ask(Rank.join, name, self._launcher.one_node, exchanges=True)

    def ask(
        self, step: Callable[..., Value], *arguments: Any, exchanges: bool = False
    ) -> list[Value]:
        """Each rank's result. Set `exchanges` for a step that waits in collectives and is short."""
        with self._running((step, arguments, True), exchanges):
            values = [step(self.rank, *arguments)]
            for peer in self.peers:
                values.append(peer.results.get())
                self.check()
        return values

    def lead(self, step: Callable[..., Value], *arguments: Any) -> Value:
        """Rank 0's result. The other ranks run the step too, and send no result."""
        with self._running((step, arguments, False), exchanges=True):
            return step(self.rank, *arguments)

    def check(self) -> None:
        """Raises if the group has failed or is closed."""
        if self.failure is not None:
            raise self.failure.with_traceback(None)
        if self._closed:
            raise EmuError("the ranks have been closed")

    def close(self) -> None:
        """Safe on any thread. Ranks that torchrun started then wait for the next group."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        atexit.unregister(self.close)
        if self._exit_timer is not None:
            self._exit_timer.cancel()
        for peer in self.peers:
            peer.stop(in_step=self.failure is None and not self._in_collective)
        self._signals.close()
        self.rank.leave()
        Group._is_open = False

    @contextmanager
    def _running(self, message: object, exchanges: bool) -> Iterator[None]:
        """Sends a step to the other ranks, while the body runs it on rank 0."""
        self.check()
        frame = pickle.dumps(message)
        with self._signals.delaying() if exchanges else nullcontext():
            self._in_collective = exchanges
            try:
                for peer in self.peers:
                    peer.link.send_frame(frame)
                yield
                self.check()  # an aborted collective returns normally, with wrong numbers
            except BaseException as error:
                self._raise_first_cause(error)
            finally:
                self._in_collective = False

    def _raise_first_cause(self, error: BaseException) -> NoReturn:
        if is_out_of_memory(error):
            self._fail(self._attribute(error, f"rank 0 on {socket.gethostname()}"))
        elif isinstance(error, Exception) and not isinstance(error, EmuError):
            self._failed.wait(1)  # a broken collective may be the first sign of a dead rank
        if self.failure is not None and isinstance(error, Exception):
            raise self.failure from None
        cause = type(error).__name__
        self._fail(error if isinstance(error, EmuError) else EmuError(f"{cause} ended the ranks"))
        raise error

    def _read(self, peer: Peer) -> None:
        """Handles all that one rank sends, on a thread of its own."""
        for frame in peer.link.frames():
            try:
                message = pickle.loads(frame)
            except Exception as error:  # if this thread died, `ask` would wait for ever
                message = EmuError(f"its reply is unreadable ({first_line(error)})")
            match message:
                case StepResult(value):
                    peer.results.put(value)
                case LogLine(level, text) if text not in self._logged:
                    self._logged.add(text)
                    log.log(level, text)
                case Exception():
                    self._fail(self._attribute(message, str(peer)))
        if not (self._closed or self.failure):
            self._fail(EmuError(f"{peer.describe_exit()}. The other ranks are stopped."))
        peer.results.put(None)  # wakes `ask`, whose `check` then raises

    def _attribute(self, error: BaseException, rank: str) -> EmuError:
        """The error as ours, with the name of the rank on which it happened."""
        if is_out_of_memory(error):
            return OutOfMemoryError(f"{rank} ran out of memory. ", self.advice())
        cause = error.message if isinstance(error, EmuError) else str(error)
        named = (InputError if isinstance(error, InputError) else EmuError)(f"{rank}: ", cause)
        named.__notes__ = getattr(error, "__notes__", [])  # the traceback on that rank
        return named

    def _fail(self, error: EmuError) -> None:
        """Stops every rank. Safe on any thread. Only the first failure is kept."""
        with self._lock:
            if self.failure is not None or self._closed:
                return
            self.failure = error
            self._exit_timer = forced_exit.schedule(error, lambda: self._in_collective)
        self._failed.set()
        threading.Thread(target=collectives.abort, daemon=True).start()
        for peer in self.peers:
            peer.stop()


def _check_can_open() -> None:
    if not dist.is_available():
        raise OptionError("tensor_parallel", "this torch is built without torch.distributed")
    if Group._is_open:
        raise EmuError("this process already runs a tensor-parallel model. Close that one first.")
    if dist.is_initialized():
        raise EmuError(
            "tensor parallelism needs torch.distributed's default group for itself. Do not call "
            "init_process_group first."
        )
