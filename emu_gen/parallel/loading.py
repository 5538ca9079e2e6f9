"""A checkpoint on several ranks. Every rank passes its checks before any reads a weight."""

import socket
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from emu_gen.checkpoint import memory
from emu_gen.checkpoint.fitting import MemoryVerdict
from emu_gen.checkpoint.load import load_model
from emu_gen.checkpoint.preflight import Checkpoint, inspect
from emu_gen.checkpoint.reader import is_split_by_inputs
from emu_gen.errors import CheckpointError
from emu_gen.model.devices import device_name
from emu_gen.model.lowbit.formats import INPUT_MULTIPLE, Parts, quantize
from emu_gen.model.placement import Placement
from emu_gen.model.transformer import Transformer
from emu_gen.options import ModelOptions
from emu_gen.parallel.collectives import largest_over_ranks
from emu_gen.parallel.group import Group
from emu_gen.parallel.rank import Rank
from emu_gen.parallel.runner import ParallelRunner
from emu_gen.parallel.shard import Shard


class RankVerdict(NamedTuple):
    host: str
    device: str  # the card's name
    verdict: MemoryVerdict


def judge_ranks(
    checkpoint: Checkpoint, placement: Placement, demand: memory.Demand, options: ModelOptions
) -> list[RankVerdict]:
    """Starts the ranks only to have each check its files and its memory."""
    with closing(Group(placement)) as group:
        _inspect_everywhere(group, checkpoint, options)
        return group.ask(_judge, demand, options)


def load_runner(
    checkpoint: Checkpoint, placement: Placement, demand: memory.Demand, options: ModelOptions
) -> ParallelRunner:
    """Starts the ranks and loads them. `placement` has been through `memory.fit`. Close it."""
    with Group(placement).closed_on_error() as group:
        group.advice = partial(memory.advice, checkpoint, placement)
        _inspect_everywhere(group, checkpoint, options)
        group.ask(_fit, demand, options)
        # Rank 0 downloads first, with a progress bar, for all the ranks that share its disk.
        checkpoint.fetch()
        group.ask(_fetch)
        group.join()
        group.ask(_load)
        return ParallelRunner(group)


def cache_limit(runner: ParallelRunner, demand: memory.Demand) -> int:
    return min(runner.group.ask(_cache_limit, demand))


def _inspect_everywhere(group: Group, checkpoint: Checkpoint, options: ModelOptions) -> None:
    group.rank.checkpoint = checkpoint
    # The default model depends on the task, which the other ranks do not know.
    named = replace(options, model=options.model or checkpoint.name)
    group.ask(_inspect, named, _identity(checkpoint))


def _identity(checkpoint: Checkpoint) -> object:
    adapters = [adapter.record["digest"] for adapter in checkpoint.adapters]
    return checkpoint.config, checkpoint.scheme, dict(checkpoint.entries), adapters


def _inspect(rank: Rank, options: ModelOptions, identity: object) -> None:
    if rank.placement.rank:
        rank.checkpoint = inspect(options)
        if _identity(rank.checkpoint) != identity:
            raise CheckpointError(
                f"{rank.checkpoint.source.where()} differs from rank 0's in its config, its "
                "tensors or its adapters. Give every node the same files."
            )


def _own(rank: Rank, demand: memory.Demand) -> memory.Demand:
    """The VQ network works on rank 0 alone."""
    return demand._replace(decode_grid=None, encode_grid=None) if rank.placement.rank else demand


def _judge(rank: Rank, demand: memory.Demand, options: ModelOptions) -> RankVerdict:
    verdict = memory.judge(rank.checkpoint, rank.placement, _own(rank, demand), options)
    return RankVerdict(socket.gethostname(), device_name(rank.placement.device), verdict)


def _fit(rank: Rank, demand: memory.Demand, options: ModelOptions) -> None:
    if rank.placement.rank:  # offloading changes no exchange, so each rank may choose it
        rank.placement = memory.fit(rank.checkpoint, rank.placement, _own(rank, demand), options)


def _fetch(rank: Rank) -> None:
    rank.checkpoint.fetch()


def _load(rank: Rank) -> None:
    with rank.on_device():
        rank.shard = Shard(load_slices(rank.checkpoint, rank.placement, rank.check), rank.placement)


def _cache_limit(rank: Rank, demand: memory.Demand) -> int:
    return memory.cache_limit(rank.checkpoint, rank.placement, _own(rank, demand))


def load_slices(
    checkpoint: Checkpoint, placement: Placement, check: Callable[[], None]
) -> Transformer:
    """All ranks call it together. `check` raises if there is no point in going on.

    A quantised share has the very numbers of the whole matrix's quantisation. The exception is
    int4 made while loading, whose column scales are fitted to the share.
    """

    def prepare(name: str, parts: Parts) -> tuple[Parts, str | None]:
        check()
        stored, wanted = checkpoint.scheme, placement.quantize
        needs_other_ranks = is_split_by_inputs(name) and name != "embedding"
        if stored is None and wanted in ("int8", "fp8") and needs_other_ranks:
            return _quantize_with_whole_rows(parts["weight"].to(placement.device), wanted), wanted
        return parts, stored

    return load_model(checkpoint, placement, prepare)


def _quantize_with_whole_rows(columns: Tensor, scheme: str) -> Parts:
    """Appends the whole row's largest weight, so that every rank computes the same scale."""
    largest = columns.abs().amax(1, keepdim=True).float()
    largest_over_ranks(largest)
    spare = largest.to(columns.dtype).expand(-1, INPUT_MULTIPLE)
    parts = quantize(torch.cat([columns, spare], dim=1), scheme)
    return parts | {"weight": parts["weight"][:, :-INPUT_MULTIPLE]}
