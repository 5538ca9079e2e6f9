"""A `Runner` whose every call runs on all the ranks."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import torch

from emu_gen.checkpoint.adapter_set import AdapterSet
from emu_gen.engine.fast_paths import GRAPHS
from emu_gen.engine.runner import Runner
from emu_gen.engine.work import Samples, Work
from emu_gen.model.config import ModelConfig
from emu_gen.model.parallel import check_ranks
from emu_gen.model.placement import Placement
from emu_gen.parallel.group import Group
from emu_gen.parallel.rank import Make, Rank
from emu_gen.parallel.traffic import exchange_cost
from vq_decoder.trial import Verdict

log = logging.getLogger("emu_gen")


class ParallelRunner(Runner):
    """`config` and `forward` are rank 0's share. `warm_up` is inherited, and so mirrored too."""

    def __init__(self, group: Group, paths: Collection[str] | None = None) -> None:
        """Each rank of `group` holds its shard already."""
        self.group = group
        self.checks = _agree_on_paths(group, paths)
        own = group.rank.runner
        self.config, self.placement, self.forward = own.config, own.placement, own.forward
        self.cost = exchange_cost(self.config, self.placement)
        self._slots = self.forward.cache.slots  # that every rank has

    @property
    def slots(self) -> int:
        return self._slots

    def resize(self, slots: int) -> None:
        """If a rank lacks the memory, all stay in step, and the engine can preempt a job."""
        self._slots = min(self._slots, slots)
        resized = self.group.ask(Rank.resize, slots)
        if not all(resized):
            raise torch.OutOfMemoryError(f"rank {resized.index(False)} cannot grow its cache")
        self._slots = slots

    def use_adapters(self, adapters: AdapterSet) -> None:
        if adapters == self.forward.switcher.in_force:
            return
        sent, key = dict(self.group.rank.adapter_sets), adapters.identity
        new = None if key in sent else adapters
        if not all(switched := self.group.ask(Rank.use_adapters, key, new, set(sent))):
            self.group.ask(Rank.release_adapters)  # so that all capture their graphs in step
            raise torch.OutOfMemoryError(f"rank {switched.index(False)} cannot hold the adapters")

    def close(self) -> None:
        self.group.close()
        vars(self).pop("forward", None)

    def copy(self, source: int, target: int, length: int) -> None:
        self.group.lead(Rank.copy, source, target, length)

    def run(self, works: Sequence[Work]) -> list[Samples]:
        return self.group.lead(Rank.run, works)


def start_runner(
    config: ModelConfig,
    placement: Placement,
    make: Make,
    *arguments: Any,
    paths: Collection[str] | None = None,
) -> ParallelRunner:
    """A runner on `placement.ranks` ranks, over weights that need no checkpoint. Close it.

    Each rank calls `make(its config, its placement, *arguments)`, which must be importable by
    name and return a transformer of that config.
    """
    check_ranks(config, placement.ranks, placement.quantize)
    with Group(placement).closed_on_error() as group:
        group.join()
        group.ask(Rank.make, config, make, arguments)
        return ParallelRunner(group, paths)


def _agree_on_paths(group: Group, paths: Collection[str] | None) -> list[Verdict]:
    """A path is used if it passed on every rank: first alone, and for graphs then with the sums."""
    by_rank = group.ask(Rank.try_paths_alone, paths)
    checks = {same[0].name: _worst(same) for same in zip(*by_rank, strict=True)}
    group.ask(Rank.switch_off, [check.name for check in checks.values() if not check.passed])
    if GRAPHS in checks and checks[GRAPHS].passed:
        checks[GRAPHS] = _worst(group.ask(Rank.try_capture, exchanges=True))
        if checks[GRAPHS].passed:
            checks[GRAPHS] = _worst(group.ask(Rank.try_graphs_together, exchanges=True))
        else:
            log.warning(
                "Not using the %s (%s). Passes will be slower.", GRAPHS, checks[GRAPHS].detail
            )
        group.ask(Rank.switch_off, [GRAPHS] * (not checks[GRAPHS].passed))
    return list(checks.values())


def _worst(checks: Sequence[Verdict]) -> Verdict:
    for rank, check in enumerate(checks):
        if not check.passed:
            return check._replace(detail=f"rank {rank}: {check.detail}")
    return checks[0]
