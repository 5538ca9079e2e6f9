"""The processes of one run: this one alone, or all that torchrun or `accelerate launch` started."""

import logging
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from emu_gen.errors import EmuError, InputError
from emu_gen.io import torchrun
from emu_gen.io.windows import IS_WINDOWS
from emu_gen.messages import Message
from emu_gen.model.devices import KINDS

Item = TypeVar("Item")
Value = TypeVar("Value")

# One process may download a model while the others wait. A process that dies is noticed at once.
_TIMEOUT = timedelta(hours=12)


class Processes:
    def __init__(self, rank: int = 0, size: int = 1, local_rank: int = 0, local_size: int = 1):
        self.rank, self.size, self.local_rank, self.local_size = rank, size, local_rank, local_size
        self.agreed_error: EmuError | None = None  # the one that every process has raised

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, on every process."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def together(self, work: Callable[[], Value]) -> Value:
        """Runs `work` on every process. If it fails on any, all raise the same error."""
        if self.size == 1:
            return work()
        try:
            result, failure = work(), None
        except EmuError as error:
            failure = socket.gethostname(), error.message, isinstance(error, InputError)
        failures = {rank: one for rank, one in enumerate(self.gather(failure)) if one}
        if not failures:
            return result
        rank, (host, message, is_input) = min(failures.items())
        if len(failures) < self.size:
            message = Message(f"on {host} (rank {rank}): ", message)
        self.agreed_error = (InputError if is_input else EmuError)(message)
        raise self.agreed_error

    def on_first(self, work: Callable[[], Value]) -> Value:
        """Runs `work` on the first process, and gives its result or its error to all."""
        result: Any = self.together(lambda: work() if self.is_first else None)
        return self.gather(result)[0]

    def share(
        self, items: Sequence[Item], work: Callable[[Sequence[Item]], Sequence[Value]]
    ) -> list[Value]:
        """Each process works on its share of the items, and all get every result, in order."""
        shares = self.gather(self.together(lambda: work(items[self.rank :: self.size])))
        return [shares[index % self.size][index // self.size] for index in range(len(items))]

    def sum(self, numbers: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(numbers)
        total = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(total)
        return total.tolist()

    def mesh(self, device: torch.device) -> DeviceMesh | None:
        """For FSDP. Until now the processes have talked over gloo alone."""
        if self.size == 1:
            return None
        kind = KINDS[device.type]
        if kind.cuda_api:
            torch.cuda.set_device(device)
        group = dist.new_group(backend=kind.collectives, timeout=_TIMEOUT)
        return DeviceMesh.from_group(group, device.type)


def whole(tensor: Tensor) -> Tensor:
    """A tensor that FSDP may have sharded. All processes must ask for it together."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@contextmanager
def joined() -> Iterator[Processes]:
    """Only the first process logs. Processes on one node listen on loopback alone."""
    if (launch := torchrun.launch()) is None:
        yield Processes()
        return
    if IS_WINDOWS:
        raise InputError("torch has no NCCL on Windows. Train in one process, or under WSL 2.")
    if launch.local_size == launch.size:
        loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={loopback}")
    if launch.rank:
        logging.getLogger("emu_gen").setLevel(logging.ERROR)
    dist.init_process_group("gloo", timeout=_TIMEOUT)
    yield Processes(*launch)
    dist.destroy_process_group()  # not after an error, when it could wait for the others
