"""Starting or joining a Ray cluster, and deciding how many workers it gets."""

import contextlib
import logging
import math
import os
import re
import signal
import socket
import threading
from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple
from unittest import mock

from emu_gen.errors import EmuError, OptionError
from emu_gen.options import ModelOptions

_CONNECT_SECONDS = 10
_OBJECT_STORE = 100 * 2**20  # only rows pass through it. The default is 30% of the memory
_LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this makes Ray bind to loopback on Linux too. Without it Ray finds its
    # address by the route to 8.8.8.8 and binds every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


class WorkerResources(NamedTuple):
    workers: int
    cpus: int  # for each. Ray gives a worker that many threads
    gpus: int


def check_options(address: str, options: ModelOptions) -> None:
    if find_spec("ray") is None:
        raise OptionError("ray", "needs Ray: pip install 'emu-gen[ray]'")
    if address not in ("local", "auto") and not re.fullmatch(r"(ray://)?[^\s/]+:\d{1,5}", address):
        raise OptionError("ray", f"must be local, auto, or the head's HOST:PORT, not {address!r}")
    if address.startswith("ray://") and find_spec("grpc") is None:
        raise OptionError("ray", "a ray:// address needs Ray's client: pip install 'emu-gen[ray]'")
    if options.device not in (None, "cpu", "cuda"):
        raise OptionError("device", "Ray gives each worker its GPUs. Use cpu or cuda.")


def hub_environment() -> dict[str, str]:
    """Such as HF_TOKEN. Not sent as Ray's runtime_env, which its dashboard and logs show."""
    return {name: value for name, value in os.environ.items() if name.startswith("HF_")}


@contextlib.contextmanager
def connected(address: str, options: ModelOptions, workers: int | None) -> Iterator[None]:
    import ray

    if ray.is_initialized():  # the caller's own connection, which stays open
        yield
        return
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as stack:
        if address == "local":
            _keep_to_this_machine(stack)
            stack.callback(ray.shutdown)
            _start(options, workers)
        else:
            _join(address)
            stack.callback(ray.shutdown)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray puts its own handler in place of ours
        yield


def _keep_to_this_machine(stack: contextlib.ExitStack) -> None:
    """Makes Ray listen on loopback only and contact nothing, until `stack` is closed."""
    import ray

    stack.enter_context(mock.patch.dict(os.environ, _LOCAL_ENVIRONMENT))
    try:
        stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        # Ray runs this server even with no dashboard. It queries the cloud metadata addresses
        # even with usage statistics off, and no option stops that.
        stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
    except (AttributeError, ImportError):
        raise EmuError(
            f"--ray local cannot keep Ray {ray.__version__} to this machine. Install "
            "ray==2.61.*, or start Ray yourself and give its address."
        ) from None


def _start(options: ModelOptions, workers: int | None) -> None:
    import ray
    import torch

    gpus = 0 if options.device == "cpu" else torch.cuda.device_count()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        ray.init(
            "local",
            num_cpus=gpus or max(cores or 1, workers or 1),  # Ray starts an idle process for each
            num_gpus=gpus,
            resources={"TPU": 0},  # looking for a TPU queries Google's metadata server
            object_store_memory=_OBJECT_STORE,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
    except Exception as error:  # Ray raises the base class itself
        raise EmuError(f"Ray did not start: {' '.join(str(error).split())}") from error


def _join(address: str) -> None:
    import ray

    try:
        if address != "auto":  # Ray itself would retry a mistyped address for many minutes
            host, _, port = address.removeprefix("ray://").rpartition(":")
            if int(port) > 65535:
                raise ValueError("no such port")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        cause = str(error).strip().split("\n")[0].removesuffix(".")
        raise OptionError("ray", f"cannot join {address}: {cause}. See `ray status`.") from None


def plan_workers(
    nodes: list[dict[str, float]], options: ModelOptions, workers: int | None
) -> WorkerResources:
    """From each node's resources. A tensor-parallel group never spans two nodes."""
    group = options.tensor_parallel or 1
    gpus = [int(node.get("GPU", 0)) for node in nodes]
    if options.device != "cpu" and (any(gpus) or options.device == "cuda"):
        groups = sum(count // group for count in gpus)
        if not groups:
            option = "tensor_parallel" if any(gpus) else "device"
            raise OptionError(option, f"no node of the cluster has {group} GPUs or more")
        if workers is not None and workers > groups:
            raise OptionError("workers", f"the cluster's GPUs hold at most {groups}")
        has_cpu_for_each = all(node.get("CPU", 0) >= node.get("GPU", 0) for node in nodes)
        return WorkerResources(workers or groups, int(has_cpu_for_each), group)
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1] or [0]
    workers = workers or len(cores)
    return WorkerResources(workers, min(cores) // math.ceil(workers / len(cores)), 0)
