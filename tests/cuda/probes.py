"""Ways to observe and to constrain the CUDA path, on a real card and on the null GPU alike."""

import ctypes
import logging
import warnings
import weakref
from collections import Counter
from contextlib import contextmanager

import torch
import triton
from torch._dynamo.utils import counters

from emu_gen.stream.rules import Answer
from tests.cuda.cards import CONTEXT_MIB

log = logging.getLogger(__name__)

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


def end_text_after(tokens):
    """Weights of zeros would write text up to its limit, which is most of a scenario's passes.

    A lower `max_text_tokens` would end it too, but would reserve less cache than a user's request.
    """
    push = Answer.push

    def push_or_start_image(answer, token):
        image_start = answer._vocabulary.image_start
        is_time = len(answer.tokens) >= tokens and image_start in answer.grammar.allowed().ids
        push(answer, image_start if is_time else token)

    Answer.push = push_or_start_image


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
    """Counts compilations, and the CUDA graphs that are captured, replayed and destroyed."""

    def __init__(self):
        counts = self._counts = Counter(kernels=0, captured=0, replayed=0, destroyed=0)
        begin, replay = torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.replay

        def counted_begin(graph, *args, **kwargs):
            counts["captured"] += 1
            weakref.finalize(graph, counts.update, ["destroyed"])
            begin(graph, *args, **kwargs)

        def counted_replay(graph):
            counts["replayed"] += 1
            replay(graph)

        torch.cuda.CUDAGraph.capture_begin = counted_begin
        torch.cuda.CUDAGraph.replay = counted_replay
        triton.knobs.runtime.jit_post_compile_hook = self._count_kernel

    def _count_kernel(self, key, fn, **_):
        self._counts["kernels"] += 1
        log.info("Triton compiled %s for %s", fn.name, key)

    def counts(self):
        counts = dict(self._counts)
        return {"compiled": counts.pop("kernels") + counters["stats"]["unique_graphs"]} | counts
