"""Time and peak memory of a call, on a CPU or a GPU."""

import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch


class Timing(NamedTuple):
    """Seconds on the clock, and of processor time, which other programs disturb less."""

    wall: float
    cpu: float


def timing(function: Callable[[], object], device: str | torch.device, repeats: int = 3) -> Timing:
    """The medians over `repeats` calls, waiting for the device. Warming up is the caller's job."""
    walls, cpus = [], []
    for _ in range(repeats):
        _wait(device)
        wall, cpu = time.perf_counter(), time.process_time()
        function()
        _wait(device)
        walls.append(time.perf_counter() - wall)
        cpus.append(time.process_time() - cpu)
    return Timing(statistics.median(walls), statistics.median(cpus))


def seconds(function: Callable[[], object], device: str | torch.device, repeats: int = 3) -> float:
    """The median time on the clock; see `timing`."""
    return timing(function, device, repeats).wall


def peak_bytes(function: Callable[[], object], device: str | torch.device) -> int:
    """The most tensor memory that the call holds at once, beyond what was held before it."""
    device = torch.device(device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints each start and stop
    # The profiler sees each allocation and release, where the process's size hides reused pages.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def _wait(device: str | torch.device) -> None:
    if torch.device(device).type != "cpu":
        torch.accelerator.synchronize(device)
