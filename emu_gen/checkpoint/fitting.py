"""An estimate held against a device, and the search for options that fit it."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

import vq_decoder
from emu_gen.checkpoint.footprint import Demand, Estimate, estimate
from emu_gen.checkpoint.layout import count_parameters
from emu_gen.checkpoint.remedies import Changes, Remedy, cumulative, first_that_fits
from emu_gen.errors import OptionError
from emu_gen.families import Family, emu35
from emu_gen.families.catalog import KnownModel
from emu_gen.io.windows import IS_WINDOWS
from emu_gen.model.config import ModelConfig
from emu_gen.model.linear import check_scheme, stored_shapes
from emu_gen.model.parallel import check_ranks, possible_ranks
from emu_gen.model.placement import Placement
from emu_gen.sizes import Grid, grid_for_ratio

TEXT_TOKENS = 1200  # of a usual request's cache: the prompts, and the text before the image
# From each scheme, those that are offered next. fp8 never is: it is as large as int8, and under
# guidance eight times as far from float32.
_SMALLER_SCHEMES = {None: ("int8", "int4"), "int8": ("int4",), "fp8": ("int4",), "int4": ()}
_SLOW_ON_A_CPU = 10**9  # parameters. Unquantised, a picture from so many takes an hour or more


def usual_demand(task: str, wide: bool, stride: int = 16, family: Family = emu35.IMAGE) -> Demand:
    """One square picture at the task's own size, from one reference where it is an edit.

    `wide` is true of a GPU, whose passes hold many more rows than a CPU's.
    """
    grid = grid_for_ratio(1, family.tasks[task]["area"], stride)
    rows = (2048, 64) if wide else (256, 8)
    if task == "ask":
        return Demand(TEXT_TOKENS, *rows, None, task=task)
    reference = grid if task == "x2i" else None
    tokens = TEXT_TOKENS + 2 * grid.tokens * (2 if reference else 1)
    return Demand(tokens, *rows, grid, reference, task=task)


class MemoryVerdict(NamedTuple):
    placement: Placement  # with the stored scheme, and with offload where it takes that
    demand: Demand
    need: Estimate
    available: int
    low_memory: bool  # The VQ network will work in strips.

    @property
    def fits(self) -> bool:
        return self.need.total <= self.available


@dataclass(frozen=True)
class Fitter:
    """The shapes that memory depends on. For a known model they need no downloaded file."""

    name: str
    family: Family
    config: ModelConfig
    vq_config: vq_decoder.VQConfig
    scheme: str | None = None
    adapter_weights: int = 0  # those that run beside quantised matrices

    @classmethod
    def of_known(cls, model: KnownModel) -> "Fitter":
        return cls(model.hub_id, model.family, model.config, vq_decoder.EMU35)

    def usual(self, task: str, placement: Placement) -> Demand:
        return usual_demand(task, placement.kind.wide, self.vq_config.stride, self.family)

    def judge(
        self, placement: Placement, demand: Demand, room: int, may_offload: bool
    ) -> MemoryVerdict:
        """The fastest way that fits, or else the smallest."""
        placement = replace(placement, quantize=self.scheme or placement.quantize)
        check_scheme(placement.quantize, placement.device)
        check_ranks(self.config, placement.ranks, placement.quantize)
        ample = self._need(placement, demand)
        # Offloading costs little, so it is worth having if the cache could not double without it,
        # as it must for an edit or for a second picture.
        if may_offload and placement.kind.own_memory and ample.total + ample.cache > room:
            placement = replace(placement, offload=True)
        need = self._need(placement, demand, room)
        return MemoryVerdict(placement, demand, need, room, need != self._need(placement, demand))

    def _need(self, placement: Placement, demand: Demand, room: float = math.inf) -> Estimate:
        adapters = (self.adapter_weights + demand.adapter_weights) * placement.dtype.itemsize
        need = estimate(self.config, self.vq_config, placement, demand, room=room - adapters)
        return need._replace(weights=need.weights + adapters, total=need.total + adapters)

    def remedy(
        self,
        placement: Placement,
        demand: Demand,
        room: int,
        may_offload: bool,
        fixed: Collection[str] = (),
    ) -> Remedy | None:
        """The mildest changes that fit, at the largest size that can. `fixed` options stay.

        Where they can, they fit a usual edit too, so that one set of options serves every command.
        """
        placement = replace(placement, quantize=self.scheme or placement.quantize)
        ways = [way for way in self._ways(placement, may_offload) if way.keys().isdisjoint(fixed)]

        def need(demand: Demand, changes: Changes) -> int:
            return self.judge(changed(placement, changes), demand, room, may_offload).need.total

        searches = [
            (ways, size, smaller) for size, smaller in _sizes(demand, self.vq_config.stride)
        ]
        if "x2i" in self.family.tasks:
            edit = self.usual("x2i", placement)._replace(adapter_weights=demand.adapter_weights)
            searches.insert(0, ([way for way in ways if need(edit, way) <= room], {}, demand))
        for some, size, smaller in searches:
            if found := first_that_fits(some, partial(need, smaller), room):
                return found._replace(changes={**found.changes, **size})
        return None

    def _ways(self, placement: Placement, may_offload: bool) -> list[Changes]:
        """Every set of changes that is worth trying, the preferred one first."""
        savings = self.savings(placement, may_offload)
        same = [{}, *self._more_cards(placement), *cumulative(*savings)]
        smaller = [
            way for one in self.other_schemes(placement) for way in cumulative(one, *savings)
        ]
        is_slow = not placement.kind.wide and count_parameters(self.config) > _SLOW_ON_A_CPU
        return smaller + same if is_slow and placement.quantize is None else same + smaller

    def _more_cards(self, placement: Placement) -> list[Changes]:
        """The other cards are taken to have as much free as this one."""
        if not placement.kind.cuda_api or IS_WINDOWS:
            return []
        cards = torch.cuda.device_count() - (placement.device.index or 0)
        possible = possible_ranks(self.config, placement.quantize)
        return [{"tensor_parallel": n} for n in possible if placement.ranks < n <= cards]

    def savings(self, placement: Placement, may_offload: bool) -> list[Changes]:
        """The options that save memory in any scheme and are not yet in use, mildest first."""
        steps: list[Changes] = []
        if placement.kind.own_memory and not (may_offload or placement.offload):
            steps.append({"offload": True})
        if placement.kind.wide and placement.dtype == torch.float32:  # A CPU is far slower in half.
            steps.append({"dtype": "bfloat16"})
        if placement.kv_cache is None:
            steps.append({"kv_cache": "int8"})
        return steps

    def other_schemes(self, placement: Placement) -> list[Changes]:
        usable = (
            one for one in _SMALLER_SCHEMES[placement.quantize] if self._can_use(one, placement)
        )
        return [] if self.scheme else [{"quantize": scheme} for scheme in usable]

    def _can_use(self, scheme: str, placement: Placement) -> bool:
        try:
            check_scheme(scheme, placement.device)
            check_ranks(self.config, placement.ranks, scheme)
            for shape in self.config.layer_shapes().values():
                stored_shapes(shape, scheme)
        except OptionError:
            return False
        return True


def changed(placement: Placement, changes: Changes) -> Placement:
    return replace(
        placement,
        ranks=changes.get("tensor_parallel", placement.ranks),
        quantize=changes.get("quantize", placement.quantize),
        offload=changes.get("offload", placement.offload),
        dtype=getattr(torch, changes["dtype"]) if "dtype" in changes else placement.dtype,
        kv_cache=changes.get("kv_cache", placement.kv_cache),
    )


def _sizes(demand: Demand, stride: int) -> Iterator[tuple[Changes, Demand]]:
    """The demand as it is, then at smaller sizes, each with the options that ask for it."""
    yield {}, demand
    if demand.decode_grid is None:
        return

    def shrink(grid: Grid, scale: float) -> Grid:
        return Grid(*(max(1, int(side * scale)) for side in grid))

    text = min(demand.cache_tokens, TEXT_TOKENS)
    for scale in (0.75, 0.5, 0.25):
        output = shrink(demand.decode_grid, scale)
        reference = demand.encode_grid and shrink(demand.encode_grid, scale)
        size: Changes = {"size": "{}x{}".format(*output.pixels(stride))}
        if reference:
            size = {**size, "area": reference.codes * stride**2}
        tokens = text + int((demand.cache_tokens - text) * scale**2)
        yield size, demand._replace(cache_tokens=tokens, decode_grid=output, encode_grid=reference)
