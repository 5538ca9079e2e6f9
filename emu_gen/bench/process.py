"""Measuring in new processes, for what a running one cannot show. It loads no torch."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from emu_gen.errors import EmuError

_ENOUGH_SECONDS = 4  # in all, after which a slow call is repeated no further


def in_new_processes(module: str, job: Any, count: int) -> list[Any]:
    """Runs `module` with `job` as JSON, and reads the JSON on its last line of output.

    The first process finds the compile caches empty, and the later ones find what it left.
    """
    results = []
    with tempfile.TemporaryDirectory(prefix="emu-gen-bench-") as cache:
        caches = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": str(Path(cache, "triton"))}
        command = [sys.executable, "-m", module, json.dumps(job)]
        for _ in range(count):
            done = subprocess.run(
                command, env=os.environ | caches, capture_output=True, errors="replace"
            )
            if done.returncode:
                cause = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
                raise EmuError(f"the measuring process failed: {cause}")
            results.append(json.loads(done.stdout.splitlines()[-1]))
    return results


def median_seconds(function: Callable[[], object], repeats: int) -> float:
    """On the clock, over at most `repeats` calls."""
    times: list[float] = []
    while len(times) < repeats and sum(times) < _ENOUGH_SECONDS:
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def peak_resident_bytes() -> int:
    """Of this process, as `top` would show it."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    if (status := Path("/proc/self/status")).exists():  # `getrusage` counts the parent's too
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS
