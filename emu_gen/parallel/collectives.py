"""This process's device mesh, and the collectives that run on it."""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from emu_gen.model.placement import Placement

# `Group` detects a dead rank. PyTorch's watchdog would end the process with a stack dump instead,
# and its monitor would keep polling a store that is gone.
_NO_WATCHDOG = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}

_mesh: DeviceMesh | None = None
_skip_sums = False


def join(store: dist.Store, placement: Placement, one_node: bool) -> None:
    """NCCL on GPUs, gloo on a CPU. Ranks on `one_node` listen on loopback only."""
    global _mesh
    settings, hook = dict(_NO_WATCHDOG), sys.excepthook
    if one_node:
        loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        settings |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": f"={loopback}"}
    with _environment(settings), _stdout_to_stderr():
        dist.init_process_group(
            placement.kind.collectives,
            store=store,
            rank=placement.rank,
            world_size=placement.ranks,
            device_id=placement.device if placement.kind.cuda_api else None,
        )
        sys.excepthook = hook  # PyTorch's puts "[rank0]" before each line of the caller's errors
        assert dist.group.WORLD is not None
        _mesh = DeviceMesh.from_group(
            dist.group.WORLD, placement.device.type, mesh_dim_names=("tensor",)
        )
        # NCCL connects and allocates on first use, which must come before the cache is sized.
        probe = torch.zeros(
            2**20 if placement.kind.collectives == "nccl" else 1, device=placement.device
        )
        sum_over_ranks(probe)
        gather(probe)[0][0].item()


def abort() -> None:
    """Makes NCCL's waiting kernels return. Blocks while a CUDA graph holds one of them."""
    if (group := dist.group.WORLD) is not None and _mesh is not None:
        with contextlib.suppress(RuntimeError):
            group.abort()


def leave() -> None:
    """Destroys the process group, even if other ranks are dead. Drop the CUDA graphs first."""
    global _mesh
    if _mesh is not None and _mesh.device_type == "cuda":
        # An exception's frames may keep a graph alive, and then `abort` never returns.
        aborting = threading.Thread(target=abort, daemon=True)
        with contextlib.suppress(RuntimeError):  # no thread starts while Python exits
            aborting.start()
            aborting.join(10)
        if aborting.ident is None or aborting.is_alive():
            return
    _mesh = None
    if dist.is_initialized():
        with contextlib.suppress(RuntimeError):
            dist.destroy_process_group()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Skips the all-reduces, so a rank that fails while testing a path blocks no other."""
    global _skip_sums
    _skip_sums = True
    try:
        yield
    finally:
        _skip_sums = False


def _group() -> dist.ProcessGroup:
    if _mesh is None:
        raise RuntimeError("this process has left its tensor-parallel group")
    return _mesh.get_group()


def sum_over_ranks(x: Tensor) -> None:
    """In place, on the current stream, where a CUDA graph captures it."""
    (_opaque_sum if torch.compiler.is_compiling() else _sum)(x)


def _sum(x: Tensor) -> None:
    if not _skip_sums:
        dist.all_reduce(x, group=_group())


# torch.compile neither traces nor removes a custom op. So compiled code works with any process
# group, and makes the same all-reduces as a rank that has fallen back to eager code.
_opaque_sum = torch.library.custom_op("emu_gen::sum_over_ranks", _sum, mutates_args=("x",))


def largest_over_ranks(x: Tensor) -> None:
    dist.all_reduce(x, dist.ReduceOp.MAX, _group())


def gather(x: Tensor) -> list[Tensor]:
    """Every rank's `x` on rank 0. The others get their own back."""
    group = _group()
    parts = [torch.empty_like(x) for _ in range(group.size())] if group.rank() == 0 else None
    dist.gather(x, parts, dst=0, group=group)
    return parts or [x]


@contextlib.contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Some versions of gloo and NCCL print a banner on standard output, where `--json` goes."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
