"""An estimate held against a device, and the search for options that fit it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from emu_gen.checkpoint.capacity import device_name
from emu_gen.checkpoint.footprint import Demand, Estimate, estimate
from emu_gen.checkpoint.source import size_text
from emu_gen.errors import DoesNotFitError, OptionError
from emu_gen.families.catalog import DEMO
from emu_gen.model.config import EMU35, ModelConfig
from emu_gen.model.linear import check_scheme, stored_shapes
from emu_gen.model.parallel import check_ranks, possible_ranks
from emu_gen.model.placement import Placement
from emu_gen.sizes import Grid
from vq_decoder import VQConfig

TEXT_TOKENS = 1200  # of a usual request's cache: the prompts, and the text before the image
_SCHEMES = [None, "fp8", "int8", "int4"]  # from the largest

_Step = tuple[list[str], Placement]  # options, and the placement that they give


class Verdict(NamedTuple):
    placement: Placement  # with the stored scheme, and with offload where it takes that
    need: Estimate
    available: int
    low_memory: bool  # the VQ network will work in strips
    remedies: dict[str, int]  # where it does not fit: options that would, and what each needs

    @property
    def fits(self) -> bool:
        return self.need.total <= self.available


@dataclass(frozen=True)
class Fitter:
    """The shapes that memory depends on. For a known model they need no downloaded file."""

    name: str
    config: ModelConfig
    vq_config: VQConfig
    scheme: str | None = None
    adapter_weights: int = 0  # those that run beside quantised matrices

    def settle(self, placement: Placement, demand: Demand, room: int, may_offload: bool) -> Verdict:
        """The fastest way that fits, or else the smallest."""
        ample = self._need(placement, demand)
        # Offloading costs little, so it is worth having if the cache could not double without it,
        # as it must for an edit or for a second picture.
        if may_offload and placement.on_gpu and ample.total + ample.cache > room:
            placement = replace(placement, offload=True)
        need = self._need(placement, demand, room)
        return Verdict(placement, need, room, need != self._need(placement, demand), {})

    def _need(
        self, placement: Placement, demand: Demand, room: float = math.inf, strips: bool = False
    ) -> Estimate:
        adapters = self.adapter_weights * placement.dtype.itemsize
        need = estimate(
            self.config, self.vq_config, placement, demand, low_memory=strips, room=room - adapters
        )
        return need._replace(weights=need.weights + adapters, total=need.total + adapters)

    def _advisable(
        self, placement: Placement, demand: Demand, room: int, may_offload: bool
    ) -> int | None:
        """The bytes needed, if they fit with the cache kept whole while the VQ network works.

        Releasing the cache makes a little more fit, but leaves too thin a margin to recommend.
        """
        found = self.settle(placement, demand, room, may_offload)
        whole = self._need(found.placement, demand, strips=True)
        return found.need.total if whole.total <= room else None

    def judge(self, placement: Placement, demand: Demand, room: int, may_offload: bool) -> Verdict:
        placement = replace(placement, quantize=self.scheme or placement.quantize)
        check_scheme(placement.quantize, placement.device)
        check_ranks(self.config, placement.ranks, placement.quantize)
        verdict = self.settle(placement, demand, room, may_offload)
        if verdict.fits:
            return verdict
        # More cards lose nothing. The others are taken to have as much free as this one.
        cards = torch.cuda.device_count() - (placement.device.index or 0) if placement.on_gpu else 0
        for ranks in possible_ranks(self.config, placement.quantize):
            if placement.ranks < ranks <= cards:
                tried = replace(placement, ranks=ranks)
                if total := self._advisable(tried, demand, room, may_offload):
                    verdict.remedies[f"--tensor-parallel {ranks}"] = total
                    break
        # Find the largest size that fits at all, and for each scheme the fewest options it needs.
        for size, smaller in _sizes(demand, self.vq_config.stride):
            for ladder in self.ladders(placement, may_offload):
                for flags, tried in ladder:
                    if total := self._advisable(tried, smaller, room, may_offload):
                        verdict.remedies[" ".join(flags + size)] = total
                        break
            if verdict.remedies:
                break
        return verdict

    def ladders(self, placement: Placement, may_offload: bool) -> Iterator[list[_Step]]:
        """For each scheme from the present one down, a list of ever more memory-saving options."""
        milder = _SCHEMES.index(placement.quantize)
        for scheme in [placement.quantize] if self.scheme else _SCHEMES[milder:]:
            is_new = scheme != placement.quantize
            if is_new and not self._can_use(scheme, placement):
                continue
            flags, tried = [f"--quantize {scheme}"] * is_new, replace(placement, quantize=scheme)
            ladder = [(flags, tried)]
            if tried.on_gpu and not (may_offload or tried.offload):
                ladder.append(
                    (flags := [*flags, "--offload"], tried := replace(tried, offload=True))
                )
            if tried.dtype == torch.float32:
                tried = replace(tried, dtype=torch.bfloat16)
                ladder.append((flags := [*flags, "--dtype bfloat16"], tried))
            if tried.kv_cache is None:
                ladder.append(([*flags, "--kv-cache int8"], replace(tried, kv_cache="int8")))
            yield ladder

    def _can_use(self, scheme: str | None, placement: Placement) -> bool:
        try:
            check_scheme(scheme, placement.device)
            check_ranks(self.config, placement.ranks, scheme)
            for shape in self.config.layer_shapes().values():
                stored_shapes(shape, scheme or "int8")
        except OptionError:
            return False
        return scheme != "fp8" or placement.on_gpu  # a CPU has no arithmetic for it

    def refusal(self, verdict: Verdict, what: str = "this request") -> DoesNotFitError:
        need, placement = verdict.need, verdict.placement
        parts = zip(("weights", "cache", "workspace", "VQ"), map(size_text, need), strict=False)
        if placement.ranks > 1:
            what += f" on each of {placement.ranks} ranks"
        return DoesNotFitError(
            f"{self.name} needs {size_text(need.total)} for {what} "
            f"({', '.join(' '.join(part) for part in parts)}), and "
            f"{device_name(placement.device)} has {size_text(verdict.available)} free.\n"
            + self.ways_out(verdict)
        )

    def ways_out(self, verdict: Verdict) -> str:
        listed = [f"{flags} ({size_text(size)})" for flags, size in verdict.remedies.items()]
        ways = [f"It fits with {', or '.join(listed)}." if listed else "No option makes it fit."]
        if self.config == EMU35 and not (listed and verdict.placement.on_gpu):
            ways.append("A GPU with 24 GB free runs it with --quantize int4 --kv-cache int8.")
        if self.name != DEMO:
            ways.append("`emu-gen models` lists what fits here, and --model demo always does.")
        return " ".join(ways)


def _sizes(demand: Demand, stride: int) -> Iterator[tuple[list[str], Demand]]:
    """The demand as it is, then at smaller sizes, each with the options that ask for it."""
    yield [], demand
    if demand.decode_grid is None:
        return

    def shrink(grid: Grid, scale: float) -> Grid:
        return Grid(*(max(1, int(side * scale)) for side in grid))

    text = min(demand.cache_tokens, TEXT_TOKENS)
    for scale in (0.75, 0.5, 0.25):
        output = shrink(demand.decode_grid, scale)
        reference = demand.encode_grid and shrink(demand.encode_grid, scale)
        flags = ["--size {}x{}".format(*output.pixels(stride))]
        flags += [f"--area {reference.codes * stride**2}"] if reference else []
        tokens = text + int((demand.cache_tokens - text) * scale**2)
        yield flags, demand._replace(cache_tokens=tokens, decode_grid=output, encode_grid=reference)
