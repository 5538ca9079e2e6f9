"""Measuring in new processes, for what a running one cannot show."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from emu_gen.errors import EmuError


def in_new_processes(module: str, job: Any, count: int) -> list[Any]:
    """Runs `module` with `job` as JSON, and reads the JSON on its last line of output.

    The first process finds the compile caches empty, and the later ones find what it left.
    """
    results = []
    with tempfile.TemporaryDirectory(prefix="emu-gen-bench-") as cache:
        caches = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": str(Path(cache, "triton"))}
        command = [sys.executable, "-m", module, json.dumps(job)]
        for _ in range(count):
            done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
            if done.returncode:
                cause = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
                raise EmuError(f"the measuring process failed: {cause}")
            results.append(json.loads(done.stdout.splitlines()[-1]))
    return results
