"""Time and peak memory of a call, on a CPU or a GPU."""

import itertools
import os
from collections.abc import Callable

import torch

from emu_gen.bench.process import median_seconds
from emu_gen.model.devices import KINDS


def seconds(function: Callable[[], object], device: str | torch.device, repeats: int = 3) -> float:
    """As `median_seconds`, and it waits for the device. Warming up is the caller's job."""

    def wait() -> None:
        if KINDS[torch.device(device).type].own_memory:
            torch.accelerator.synchronize(device)

    def call() -> None:
        function()
        wait()

    wait()
    return median_seconds(call, repeats)


def peak_bytes(function: Callable[[], object], device: str | torch.device) -> int:
    """The most tensor memory that the call holds at once, beyond what was held before it."""
    device = torch.device(device)
    if KINDS[device.type].cuda_api:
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
