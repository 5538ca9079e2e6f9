"""Ways to observe and to constrain the CUDA path, on a real card and on the null GPU alike."""

import ctypes
import warnings
import weakref
from contextlib import contextmanager

import torch
import triton
from torch._dynamo.utils import counters

from tests.cuda.cards import CONTEXT_MIB

MIB, GIB = 2**20, 2**30


def take_memory(size):
    """Takes bytes from the card past torch's allocator, as another program would."""
    if size > 0:
        address = ctypes.c_size_t()
        status = ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(
            ctypes.byref(address), ctypes.c_size_t(int(size))
        )
        assert status == 0, f"CUDA error {status} while taking {size / GIB:.2f} GiB"


def cap_memory(card):
    """Leaves as much free as that card would have."""
    torch.cuda.synchronize()
    take_memory(torch.cuda.mem_get_info()[0] - (card.mib - CONTEXT_MIB) * MIB)


def peak_since_last_call():
    """GiB held by the process, with the CUDA context."""
    peak = torch.cuda.max_memory_reserved() + CONTEXT_MIB * MIB
    torch.cuda.reset_peak_memory_stats()
    return peak / GIB


@contextmanager
def counting_syncs():
    """Yields a list that ends up with an item for each time that the host waited for the card."""
    syncs = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield syncs
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncs += [one for one in caught if "called a synchronizing" in str(one.message)]


class Activity:
    """Counts compilations, and the CUDA graphs that were captured and destroyed."""

    def __init__(self):
        self.captured = self.destroyed = self._kernels = 0
        begin = torch.cuda.CUDAGraph.capture_begin

        def capture_begin(graph, *args, **kwargs):
            self.captured += 1
            weakref.finalize(graph, self._count_destroyed)
            return begin(graph, *args, **kwargs)

        torch.cuda.CUDAGraph.capture_begin = capture_begin
        triton.knobs.runtime.jit_post_compile_hook = self._count_kernel

    def _count_destroyed(self):
        self.destroyed += 1

    def _count_kernel(self, **_):
        self._kernels += 1

    @property
    def compiled(self):
        return self._kernels + counters["stats"]["unique_graphs"]
