"""An estimate held against a device, and the search for options that fit it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

import vq_decoder
from emu_gen.checkpoint.footprint import Demand, Estimate, estimate
from emu_gen.checkpoint.remedies import Changes, Remedy, as_options, cumulative, first_that_fits
from emu_gen.checkpoint.source import size_text
from emu_gen.errors import DoesNotFitError, OptionError
from emu_gen.families.catalog import DEMO, KnownModel
from emu_gen.io.windows import IS_WINDOWS
from emu_gen.messages import Message, Option, Part
from emu_gen.model.config import EMU35, ModelConfig
from emu_gen.model.devices import device_name
from emu_gen.model.linear import check_scheme, stored_shapes
from emu_gen.model.parallel import check_ranks, possible_ranks
from emu_gen.model.placement import Placement
from emu_gen.sizes import Grid

TEXT_TOKENS = 1200  # of a usual request's cache: the prompts, and the text before the image
# Every refusal and recommendation offers the schemes in this order, from the one in use on. fp8
# is faster than int8 at the same size, but under guidance it is eight times as far from float32.
PREFERRED_SCHEMES = (None, "int8", "fp8", "int4")
_ON_24_GB = {"quantize": "int4", "kv_cache": "int8"}  # all that fits the 34B model on such a card


class MemoryVerdict(NamedTuple):
    placement: Placement  # with the stored scheme, and with offload where it takes that
    need: Estimate
    available: int
    low_memory: bool  # The VQ network will work in strips.
    remedies: tuple[Remedy, ...] = ()  # where it does not fit. The preferred one comes first.

    @property
    def fits(self) -> bool:
        return self.need.total <= self.available


@dataclass(frozen=True)
class Fitter:
    """The shapes that memory depends on. For a known model they need no downloaded file."""

    name: str
    config: ModelConfig
    vq_config: vq_decoder.VQConfig
    scheme: str | None = None
    adapter_weights: int = 0  # those that run beside quantised matrices

    @classmethod
    def of_known(cls, model: KnownModel) -> "Fitter":
        return cls(model.hub_id, model.config, vq_decoder.EMU35)

    def judge(
        self, placement: Placement, demand: Demand, room: int, may_offload: bool
    ) -> MemoryVerdict:
        placement = replace(placement, quantize=self.scheme or placement.quantize)
        check_scheme(placement.quantize, placement.device)
        check_ranks(self.config, placement.ranks, placement.quantize)
        verdict = self._settle(placement, demand, room, may_offload)
        if verdict.fits:
            return verdict
        return verdict._replace(remedies=self._remedies(placement, demand, room, may_offload))

    def _settle(
        self, placement: Placement, demand: Demand, room: int, may_offload: bool
    ) -> MemoryVerdict:
        """The fastest way that fits, or else the smallest."""
        ample = self._need(placement, demand)
        # Offloading costs little, so it is worth having if the cache could not double without it,
        # as it must for an edit or for a second picture.
        if may_offload and placement.kind.own_memory and ample.total + ample.cache > room:
            placement = replace(placement, offload=True)
        need = self._need(placement, demand, room)
        return MemoryVerdict(placement, need, room, need != self._need(placement, demand))

    def _need(
        self, placement: Placement, demand: Demand, room: float = math.inf, strips: bool = False
    ) -> Estimate:
        adapters = (self.adapter_weights + demand.adapter_weights) * placement.dtype.itemsize
        need = estimate(
            self.config, self.vq_config, placement, demand, low_memory=strips, room=room - adapters
        )
        return need._replace(weights=need.weights + adapters, total=need.total + adapters)

    def _remedies(
        self, placement: Placement, demand: Demand, room: int, may_offload: bool
    ) -> tuple[Remedy, ...]:
        """At the largest size that fits at all: more cards, and each scheme's fewest options."""

        def need(demand: Demand, changes: Changes) -> int:
            found = self._settle(_changed(placement, changes), demand, room, may_offload)
            # Releasing the cache while the VQ network works makes a little more fit, but leaves
            # too thin a margin to recommend.
            cache_kept = self._need(found.placement, demand, strips=True)
            return max(found.need.total, cache_kept.total)

        savings = self.savings(placement, may_offload)
        for size, smaller in _sizes(demand, self.vq_config.stride):
            searches = [] if size else [self._more_cards(placement)]
            searches += (
                [{**changes, **size} for changes in cumulative(scheme, *savings)]
                for scheme in ({}, *self.other_schemes(placement))
            )
            found = (first_that_fits(one, partial(need, smaller), room) for one in searches)
            if remedies := tuple(remedy for remedy in found if remedy):
                return remedies
        return ()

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
        if placement.dtype == torch.float32:
            steps.append({"dtype": "bfloat16"})
        if placement.kv_cache is None:
            steps.append({"kv_cache": "int8"})
        return steps

    def other_schemes(self, placement: Placement) -> list[Changes]:
        later = PREFERRED_SCHEMES[PREFERRED_SCHEMES.index(placement.quantize) + 1 :]
        usable = (scheme for scheme in later if scheme and self._can_use(scheme, placement))
        return [] if self.scheme else [{"quantize": scheme} for scheme in usable]

    def _can_use(self, scheme: str, placement: Placement) -> bool:
        try:
            check_scheme(scheme, placement.device)
            check_ranks(self.config, placement.ranks, scheme)
            for shape in self.config.layer_shapes().values():
                stored_shapes(shape, scheme)
        except OptionError:
            return False
        return scheme != "fp8" or placement.kind.fp8

    def refusal(self, verdict: MemoryVerdict, what: str = "this request") -> DoesNotFitError:
        need, placement = verdict.need, verdict.placement
        parts = zip(("weights", "cache", "workspace", "VQ"), map(size_text, need), strict=False)
        if placement.ranks > 1:
            what += f" on each of {placement.ranks} ranks"
        listed = [Message(one.options, f" ({size_text(one.total)})") for one in verdict.remedies]
        advice: list[Part] = ["No option makes it fit."]
        if listed:
            advice = ["It fits with ", Message.joined(", or ", listed), "."]
        if self.config == EMU35 and not (listed and placement.kind.own_memory):
            advice += [" A GPU with 24 GB free runs it with ", as_options(_ON_24_GB), "."]
        if self.name != DEMO:
            demo = Option("model", DEMO)
            advice += [" `emu-gen models` lists what fits here, and ", demo, " always does."]
        return DoesNotFitError(
            f"{self.name} needs {size_text(need.total)} for {what} "
            f"({', '.join(' '.join(part) for part in parts)}), and "
            f"{device_name(placement.device)} has {size_text(verdict.available)} free.\n",
            *advice,
        )


def _changed(placement: Placement, changes: Changes) -> Placement:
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
