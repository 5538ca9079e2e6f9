"""What the tests have each rank do. The ranks import this module, so it stays light."""

import os
from dataclasses import replace
from unittest.mock import patch

import torch
import torch.distributed as dist

from emu_gen.checkpoint.preflight import inspect
from emu_gen.model import attention
from emu_gen.model.lowbit import products, trial
from emu_gen.options import ModelOptions
from emu_gen.parallel.loading import load_slices
from emu_gen.parallel.shard import Shard


def load(rank, folder, changes):
    """In place of starting new ranks, which takes seconds."""
    patch.stopall()
    rank.placement = replace(rank.placement, **{"quantize": None, "kv_cache": None} | changes)
    part = load_slices(inspect(ModelOptions(model=folder)), rank.placement, rank.check)
    rank.shard = Shard(part, rank.placement)


def plain_products():
    return patch.object(trial, "fast_product", lambda *_: products.DEQUANTISING)


def load_with_plain_products(rank, folder, changes):
    with plain_products():
        load(rank, folder, changes)


def tensors(rank):
    return {name.replace(".own.", "."): one.float() for name, one in rank.shard.named_buffers()}


def hidden_states(rank, feeds):
    with torch.inference_mode():
        return rank.runner.forward(feeds)


def use_plain_kernel(rank, broken_on=None):
    """Plain attention over the kernel's table, so that the graphs' path runs on a CPU."""

    def kernel_attention(forward, tiles, multiprocessors=None):
        def attend(queries, cache):
            spans = [attention.Span(*tile) for tile in tiles.tolist() if tile[1]]
            result = attention.attend(spans, forward.cache.positions, queries, cache)
            return result + (rank.placement.rank == broken_on)

        return attend

    patch("emu_gen.engine.forward.Forward.kernel_attention", kernel_attention).start()


def paths_in_use(rank):
    forward = rank.runner.forward
    compiled = forward.compiled is not None and forward.compiled.failure is None
    return forward.kernel, compiled, forward.graphs is not None


def graph_count(rank):
    return len(rank.runner.forward.graphs)


def limit_cache(rank, index, slots):
    allocate = rank.runner.forward.cache._allocate

    def limited(wanted):
        if wanted > slots:
            raise torch.OutOfMemoryError
        return allocate(wanted)

    if rank.placement.rank == index:
        rank.runner.forward.cache._allocate = limited


def run_out_of_memory_in_a_pass(rank, index):
    def forward(x, partners):
        raise torch.OutOfMemoryError

    if rank.placement.rank == index:
        rank.shard.layers[1].gate_up.forward = forward


def start_counting(rank):
    rank.counted = []
    for name in ("all_reduce", "gather"):

        def count(x, *arguments, name=name, real=getattr(dist, name), **options):  # noqa: B008
            rank.counted.append((name, x.nbytes))
            return real(x, *arguments, **options)

        patch.object(dist, name, count).start()


def counted(rank):
    patch.stopall()
    return rank.counted


def process_id(rank):
    return os.getpid()


def sum_without(rank, index):
    """Leaves the others waiting in a collective."""
    if rank.placement.rank != index:
        dist.all_reduce(torch.ones(1))
