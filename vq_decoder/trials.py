"""Choosing a route: each fast path joins it only after matching the plain path on a probe."""

import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec

import torch
from torch import Tensor

from vq_decoder import fast, strips
from vq_decoder.compiling import Compiled, first_line
from vq_decoder.memory import is_out_of_memory
from vq_decoder.model import VQModel
from vq_decoder.route import LARGEST_EAGER, Route

log = logging.getLogger("vq_decoder")

# Peak signal-to-noise ratios against the plain float32 path, in dB.
HALF_FLOOR = 40.0
_FLOAT32_FLOOR = 70.0
_ROUNDING = 6.0  # what another order of operations may lose in half precision


@dataclass(frozen=True)
class Wishes:
    half: bool = False
    fused: bool = False
    compile: bool = False
    autotune: bool = False


class Trials:
    """The routes of one direction on one kind of device, each found on first use.

    With `verify` off, the paths that are plain PyTorch operators in float32 are taken on trust.
    """

    def __init__(self, model: VQModel, encode: bool, wishes: Wishes, verify: bool) -> None:
        self.layers = model.layers(encode)
        self.verify = verify
        self.results: list[tuple[str, bool, str]] = []
        self._model, self._encode, self._wishes = model, encode, wishes
        self._name = "VQ encoder" if encode else "VQ decoder"
        self._floor = _FLOAT32_FLOOR

    @cached_property
    def exact(self) -> Route:
        """Float32, eager, and nothing but PyTorch's own operators."""
        if not self._encode:
            name = "channels-last and folded upsample"
            route = Route(winograd=self._device.type == "cpu")
        elif self._device.type == "cuda":
            # Without tensor cores, cuDNN's convs are channels-first and would transpose each input.
            name, route = "in-place layers", Route(layout=torch.contiguous_format)
        else:
            name, route = "channels-last", Route()
        if self.verify and not self._passes(name, route, _FLOAT32_FLOOR):
            return Route(plain=True)
        return route

    @cached_property
    def fastest(self) -> Route:
        route, wishes = self.exact, self._wishes
        if route.plain:
            return route
        if wishes.half:
            route = self._in_half(route)
        if wishes.fused and find_spec("triton") is None:
            log.warning("Triton is not installed, so the VQ decoder uses a slower GroupNorm.")
        elif wishes.fused and self._passes("fused GroupNorm", new := replace(route, fused=True)):
            route = new
        if wishes.compile:
            compiled = Compiled(fast.residual, autotune=wishes.autotune, dynamic=False)
            if self._passes("compiled blocks", new := replace(route, compiled=compiled)):
                route = new
        return route

    @cached_property
    def strips_work(self) -> bool:
        if self.fastest.plain:
            return False
        # The probe is small, so it is cut as finely as can be.
        return not self.verify or self._passes("low memory", self.in_strips(self.fastest, 1))

    @staticmethod
    def in_strips(route: Route, values: int | None = None) -> Route:
        return replace(route, strip_values=values or strips.STRIP_VALUES)

    def _in_half(self, route: Route) -> Route:
        """Float16 is the more exact, and bfloat16 the one that cannot overflow."""
        found = []
        for name in ("float16", "bfloat16"):
            half = replace(route, dtype=getattr(torch, name), winograd=False)
            score, detail = self._score(half)
            if score > HALF_FLOOR:
                self._floor = max(HALF_FLOOR, min(score - _ROUNDING, _FLOAT32_FLOOR))
                self.results.append((f"{self._name}: {name}", True, detail))
                return half
            found.append(f"{name}: {detail}")
        log.warning(
            "The VQ decoder stays in float32: half precision is not above %.0f dB (%s).",
            *(HALF_FLOOR, "; ".join(found)),
        )
        return route

    def _passes(self, name: str, route: Route, floor: float | None = None) -> bool:
        floor = floor or self._floor
        score, detail = self._score(route)
        if route.compiled is not None and route.compiled.failure is not None:
            return False  # Not a mismatch, and already announced.
        passed = score > floor
        self.results.append((f"{self._name}: {name}", passed, detail))
        if not passed:
            log.warning(
                "%s: the fast path '%s' failed its check (%s; it needs %.0f dB) and is off.",
                *(self._name, name, detail, floor),
            )
        return passed

    def _score(self, route: Route) -> tuple[float, str]:
        x, expected = (tensor.to(self._device) for tensor in self._probe)
        try:
            result = route.run(self.layers, x)
        except Exception as error:  # A kernel that cannot build or launch here.
            if is_out_of_memory(error):
                raise
            return -math.inf, first_line(error)
        if not result.isfinite().all():
            return -math.inf, "values overflow"
        if self._encode:
            score = decibels(result, expected, float(expected.max() - expected.min()))
        else:
            score = decibels(result.clamp(-1, 1), expected.clamp(-1, 1), 2.0)
        return score, f"{score:.0f} dB against the plain path"

    @property
    def _device(self) -> torch.device:
        return next(self.layers[0].parameters()).device

    @cached_property
    def _probe(self) -> tuple[Tensor, Tensor]:
        """A fixed input, part noise and part flat, and what the plain path makes of it."""
        config = self._model.config
        generator = torch.Generator().manual_seed(0)
        if self._encode:
            x = torch.rand(1, 3, 5 * config.stride, 3 * config.stride, generator=generator) * 2 - 1
            x[:, :, : config.stride] = 1.0
        else:
            # Large enough for every block to be compiled now, and checked, and not at a later size.
            side = max(5, math.isqrt(LARGEST_EAGER // min(config.widths[-1], 4 * config.ch)) + 1)
            codes = torch.randint(config.codebook_size, (1, side, side + 2), generator=generator)
            codes[:, :2] = int(codes[0, 0, 0])
            table = self._model.quantize
            x = table(codes.to(table.embedding.weight.device))
        return x.cpu(), Route(plain=True).run(self.layers, x.to(self._device)).cpu()


def decibels(result: Tensor, expected: Tensor, peak: float) -> float:
    """Peak signal-to-noise ratio, 200 for identical tensors."""
    error = float((result.float() - expected.float()).square().mean()) / (peak or 1.0) ** 2
    return -10 * math.log10(max(error, 1e-20))
