"""What each rank holds, rank 0 included, and the steps that `Group` has all of them take."""

import gc
import os
from collections.abc import Callable, Collection, Hashable, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch

from emu_gen.checkpoint.adapter_set import AdapterSet
from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.engine import fast_paths
from emu_gen.engine.fast_paths import COMPILED, CPU_KERNELS, GRAPHS, KERNEL
from emu_gen.engine.runner import Runner
from emu_gen.engine.work import Samples, Work
from emu_gen.model.config import ModelConfig
from emu_gen.model.parallel import shard_config
from emu_gen.model.placement import Placement, choose_device
from emu_gen.model.transformer import Transformer
from emu_gen.parallel import collectives
from emu_gen.parallel.launch import launcher
from emu_gen.parallel.shard import Shard
from vq_decoder.compiling import first_line
from vq_decoder.memory import is_out_of_memory
from vq_decoder.trial import Verdict

Make = Callable[..., Transformer]  # (a rank's config, its placement, *arguments) -> its part


class Rank:
    checkpoint: Checkpoint
    shard: Shard
    runner: Runner

    def __init__(self, index: int, placement: Placement) -> None:
        """`placement` is rank 0's, until `take_card`."""
        self.placement = replace(placement, rank=index)
        self.check: Callable[[], None] = _go_on  # raises once the group has failed
        self.adapter_sets: MutableMapping[Hashable, AdapterSet] = (
            {} if index else WeakValueDictionary()
        )
        self._threads: int | None = None

    def on_device(self) -> AbstractContextManager[Any]:
        return (
            torch.cuda.device(self.placement.device)
            if self.placement.kind.cuda_api
            else nullcontext()
        )

    def take_card(self, first_card: int) -> None:
        if self.placement.kind.cuda_api and self.placement.rank:
            offset = launcher(self.placement.ranks).local_rank(self.placement.rank)
            device = choose_device(f"cuda:{first_card + offset}")
            torch.cuda.set_device(device)  # or pinning memory would start a context on card 0
            self.placement = replace(self.placement, device=device)

    def join(self, name: str, one_node: bool) -> None:
        """`name` is a file, or under torchrun a prefix in its store."""
        ranks = self.placement.ranks
        store = launcher(ranks).open_store(name)
        if not self.placement.kind.own_memory and "OMP_NUM_THREADS" not in os.environ:
            self._threads = torch.get_num_threads()
            torch.set_num_threads(max(1, self._threads // ranks))
        with self.on_device():
            collectives.join(store, self.placement, one_node)

    def leave(self) -> None:
        if hasattr(self, "runner"):
            self._drop_graphs()  # NCCL waits for ever for a graph that holds one of its kernels
            del self.runner
        if hasattr(self, "shard"):
            del self.shard
        collectives.leave()
        # Under torchrun this process lives on, and may load another model.
        if self.placement.rank and self.placement.kind.cuda_api:
            gc.collect()
            torch.cuda.empty_cache()
        if self._threads is not None:
            torch.set_num_threads(self._threads)

    def make(self, config: ModelConfig, make: Make, arguments: Sequence[Any]) -> None:
        with self.on_device():
            part = make(shard_config(config, self.placement.ranks), self.placement, *arguments)
        self.shard = Shard(part, self.placement)

    def try_paths_alone(self, paths: Collection[str] | None) -> list[Verdict]:
        with collectives.alone():
            self.runner = Runner(self.shard, self.placement, paths)
        self._drop_graphs()  # they were captured without the all-reduces
        return self.runner.checks

    def try_capture(self) -> Verdict:
        """Captures an all-reduce and never replays it, so a rank that fails blocks no other."""
        if self.placement.kind.graphs:
            x = torch.zeros(2, self.shard.config.width, device=self.placement.device)
            try:
                with self.on_device():
                    collectives.sum_over_ranks(x)  # NCCL connects for each size on first use
                    graph = torch.cuda.CUDAGraph()
                    with torch.cuda.graph(graph, None, torch.cuda.Stream(), "thread_local"):
                        collectives.sum_over_ranks(x)
            except RuntimeError as failure:
                return Verdict(GRAPHS, False, first_line(failure))
        return Verdict(GRAPHS, True, "")

    def try_graphs_together(self) -> Verdict:
        self.runner.forward.graphs = None
        with torch.inference_mode(), self.on_device():
            return fast_paths.switch_on(self.runner.forward, [GRAPHS])[0]

    def switch_off(self, names: Collection[str]) -> None:
        """All ranks must take the same paths, because padding changes an all-reduce's size."""
        forward = self.runner.forward
        if KERNEL in names:
            forward.kernel = False
        if CPU_KERNELS in names:
            forward.cpu_kernels = False
        if COMPILED in names:
            forward.compiled = None
        if KERNEL in names or GRAPHS in names:
            self._drop_graphs()
            forward.graphs = None

    def resize(self, slots: int) -> bool:
        return _has_memory_for(partial(self.runner.resize, slots))

    def use_adapters(self, key: Hashable, new: AdapterSet | None, kept: set[Hashable]) -> bool:
        """A set is sent once, as `new`, and then stays for as long as rank 0 has it."""
        for unused in set(self.adapter_sets) - kept:
            self.adapter_sets.pop(unused, None)
        if new is not None:
            self.adapter_sets[key] = new
        return _has_memory_for(partial(self.runner.use_adapters, self.adapter_sets[key]))

    def release_adapters(self) -> None:
        self._drop_graphs()
        with torch.inference_mode():
            self.runner.forward.switcher.release()

    def copy(self, source: int, target: int, length: int) -> None:
        self.runner.copy(source, target, length)

    def run(self, works: Sequence[Work]) -> list[Samples]:
        first_code = self.shard.config.first_code
        draws = [w.draw for w in works if w.draw and w.draw.allowed.span.start == first_code]
        self.shard.top_k = max((draw.sampling.top_k for draw in draws), default=1)
        if any(draw.logprobs for draw in draws):  # they are normalised over every code
            self.shard.top_k = self.shard.config.codebook_size
        return self.runner.run(works)

    def _drop_graphs(self) -> None:
        if self.runner.forward.graphs is not None:
            self.runner.forward.graphs.clear()


def _has_memory_for(step: Callable[[], None]) -> bool:
    try:
        step()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True


def _go_on() -> None:
    """A rank above 0 has nothing to check: on a failure, its process is ended."""
