"""Torch's own OpenMP runtime. A second pool of threads would compete with torch's.

It is entered as code from GCC enters it, and on Windows as code from Microsoft's compiler does.
"""

import ctypes
from functools import cache
from pathlib import Path

import torch

from emu_gen.io.windows import IS_WINDOWS

BARRIER = "_vcomp_barrier" if IS_WINDOWS else "GOMP_barrier"
# On Linux, a lookup in a library also searches the libraries that it needs.
_FILE = Path(torch.__file__).parent / "lib/libiomp5md.dll" if IS_WINDOWS else torch._C.__file__


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(_FILE))


def is_available() -> bool:
    return Path(_FILE).exists() and hasattr(_library(), BARRIER)


def addresses() -> dict[str, int | None]:
    """Of the functions that kernels call."""
    names = ("omp_get_thread_num", "omp_get_num_threads", BARRIER)
    return {name: ctypes.cast(_library()[name], ctypes.c_void_p).value for name in names}


def run(function: ctypes.c_void_p, argument: bytes) -> None:
    """Calls the function on each of torch's threads, and returns when all have ended."""
    library, threads = _library(), torch.get_num_threads()
    if IS_WINDOWS:
        library._vcomp_set_num_threads(threads)
        library._vcomp_fork(True, 1, function, argument)  # in parallel, with one argument
    else:
        library.GOMP_parallel(function, argument, threads, 0)
