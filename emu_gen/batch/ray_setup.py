"""Reaching a Ray cluster, and deciding how many workers it gets."""

import contextlib
import logging
import os
import re
import socket
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec

from emu_gen.batch.local_ray import local_ray
from emu_gen.errors import OptionError
from emu_gen.io import values
from emu_gen.options import ModelOptions

_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Crew:
    workers: int
    cpus: int  # for each. Ray gives a worker that many threads
    gpus: int


def check_options(address: str, options: ModelOptions) -> None:
    if find_spec("ray") is None:
        raise OptionError("ray", "needs Ray: pip install 'emu-gen[ray]'")
    if address not in ("local", "auto") and not re.fullmatch(r"(ray://)?[^\s/]+:\d{1,5}", address):
        raise OptionError("ray", f"must be local, auto, or the head's HOST:PORT, not {address!r}")
    if options.device not in (None, "cpu", "cuda"):
        raise OptionError("device", "Ray gives each worker its GPUs. Use cpu or cuda.")


def with_absolute_paths(options: ModelOptions) -> ModelOptions:
    """A worker has its own working directory. `~` stays, for each node's own home."""
    for name in ("model", "vq", "tokenizer"):
        value = getattr(options, name)
        if value not in (None, "demo") and os.path.lexists(value):
            options = replace(options, **{name: values.path(value).absolute()})  # type: ignore[arg-type]
    return options


@contextlib.contextmanager
def connected(address: str, options: ModelOptions, workers: int | None) -> Iterator[None]:
    import ray

    if ray.is_initialized():  # the caller's own connection, which stays open
        yield
    elif address == "local":
        import torch

        gpus = 0 if options.device == "cpu" else torch.cuda.device_count()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        # Ray starts an idle process for each CPU that it is told of.
        with local_ray(gpus or max(cores or 1, workers or 1), gpus):
            yield
    else:
        try:
            _knock(address)
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError, ImportError) as error:
            cause = str(error).strip().split("\n")[0].removesuffix(".")
            raise OptionError("ray", f"cannot join {address}: {cause}. See `ray status`.") from None
        try:
            yield
        finally:
            ray.shutdown()


def _knock(address: str) -> None:
    """Ray itself would retry a mistyped address for many minutes."""
    if address != "auto":
        host, _, port = address.removeprefix("ray://").rpartition(":")
        if int(port) > 65535:
            raise ValueError("no such port")
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()


def plan_crew(nodes: list[dict[str, float]], options: ModelOptions, workers: int | None) -> Crew:
    """From each node's resources. A tensor-parallel group never spans two nodes."""
    group = options.tensor_parallel or 1
    cards = [int(node.get("GPU", 0)) for node in nodes]
    if options.device != "cpu" and (any(cards) or options.device == "cuda"):
        room = sum(count // group for count in cards)
        if not room:
            option = "tensor_parallel" if any(cards) else "device"
            raise OptionError(option, f"no node of the cluster has {group} GPUs or more")
        if workers is not None and workers > room:
            raise OptionError("workers", f"the cluster's GPUs hold at most {room}")
        return Crew(workers or room, int(all(_has_cpu_for_each(n) for n in nodes)), group)
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1] or [0]
    workers = workers or len(cores)
    return Crew(workers, min(cores) // -(-workers // len(cores)), 0)


def _has_cpu_for_each(node: dict[str, float]) -> bool:
    return node.get("CPU", 0) >= node.get("GPU", 0)
