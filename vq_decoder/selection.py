"""Choosing how the network runs. A fast path is used if it matches the plain model on a probe."""

import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec

import torch
from torch import Tensor

from vq_decoder import fast
from vq_decoder.compiling import Compiled, first_line
from vq_decoder.config import VQError
from vq_decoder.memory import is_out_of_memory
from vq_decoder.model import VQModel
from vq_decoder.route import LARGEST_EAGER, Route
from vq_decoder.trial import Verdict, decibels

log = logging.getLogger("vq_decoder")

# Peak signal-to-noise ratios against the plain float32 path, in dB.
HALF_FLOOR = 40.0
_FLOAT32_FLOOR = 70.0
_ROUNDING = 6.0  # what another order of operations may lose in half precision


@dataclass(frozen=True)
class DecoderOptions:
    """The optional fast paths to try. The encoder takes none."""

    half: tuple[str, ...] = ()  # names of dtypes, the preferred one first
    fused: bool = False
    compile: bool = False
    autotune: bool = False


class Selection:
    """The routes for encoding, or for decoding, on one kind of device.

    `float32` uses PyTorch's own operators alone, and `fastest` adds each option that passes.
    With `verify` off nothing is checked, which suits float32 on a CPU.
    """

    def __init__(self, model: VQModel, encode: bool, options: DecoderOptions, verify: bool) -> None:
        self.layers, self.verify = model.layers(encode), verify
        self.checks: list[Verdict] = []
        self._encode, self._floor = encode, _FLOAT32_FLOOR
        self._name = "VQ encoder" if encode else "VQ decoder"
        self.float32 = self.fastest = Route(plain=True)
        if verify:
            self._input = _probe(model, encode, options.compile)
            if self._device.type == "mps":  # where torch's own operators have been wrong
                self._expected = self.float32.run(self.layers, self._input)
                self._require_the_cpus_result()
            self._expected = self.float32.run(self.layers, self._input.to(self._device)).cpu()

        if not self._adopt(*self._float32_route()):
            return
        self.float32 = self.fastest
        if options.half:
            self._adopt_half(options.half)
        if options.fused and find_spec("triton") is None:
            log.warning("Triton is not installed, so the VQ decoder uses a slower GroupNorm.")
        elif options.fused:
            self._adopt("fused GroupNorm", replace(self.fastest, fused=True))
        if options.compile:
            compiled = Compiled(fast.residual, autotune=options.autotune, dynamic=False)
            self._adopt("compiled blocks", replace(self.fastest, compiled=compiled))

    @cached_property
    def strips_work(self) -> bool:
        """Checked when memory is first short. The probe is small, so its strips are the finest."""
        finest = replace(self.fastest, strip_values=1)
        return not self.fastest.plain and self._passes("low memory", finest)

    @property
    def _device(self) -> torch.device:
        return next(self.layers[0].parameters()).device

    def _require_the_cpus_result(self) -> None:
        score, detail = self._score(self.float32)
        if not score > HALF_FLOOR:
            raise VQError(
                f"the {self._name} does not give the CPU's result on this GPU ({detail}). "
                "Use the CPU, or another release of torch."
            )
        self.checks.append(Verdict(f"{self._name}: against the CPU", True, detail))

    def _float32_route(self) -> tuple[str, Route]:
        if not self._encode:
            return "channels-last and folded upsample", Route(winograd=self._device.type == "cpu")
        if self._device.type != "cpu":
            # Without tensor cores, cuDNN's convs are channels-first and would transpose each input.
            return "in-place layers", Route(layout=torch.contiguous_format)
        return "channels-last", Route()

    def _adopt(self, name: str, route: Route) -> bool:
        if passed := self._passes(name, route):
            self.fastest = route
        return passed

    def _adopt_half(self, dtypes: tuple[str, ...]) -> None:
        failures = []
        for name in dtypes:
            route = replace(self.fastest, dtype=getattr(torch, name), winograd=False)
            score, detail = self._score(route)
            if score > HALF_FLOOR:
                self.fastest = route
                self._floor = max(HALF_FLOOR, min(score - _ROUNDING, _FLOAT32_FLOOR))
                self.checks.append(Verdict(f"{self._name}: {name}", True, detail))
                return
            failures.append(f"{name}: {detail}")
        log.log(
            logging.WARNING if "float16" in dtypes else logging.DEBUG,  # bfloat16 often falls short
            "The VQ decoder stays in float32: half precision is not above %.0f dB (%s).",
            *(HALF_FLOOR, "; ".join(failures)),
        )

    def _passes(self, name: str, route: Route) -> bool:
        if not self.verify:
            return True
        score, detail = self._score(route)
        if route.compiled is not None and route.compiled.failure is not None:
            return False  # There is no compiler, and `Compiled` has said so.
        passed = score > self._floor
        self.checks.append(Verdict(f"{self._name}: {name}", passed, detail))
        if not passed:
            log.warning(
                "%s: the fast path '%s' failed its check (%s; it needs %.0f dB) and is off.",
                *(self._name, name, detail, self._floor),
            )
        return passed

    def _score(self, route: Route) -> tuple[float, str]:
        """The route's result on the probe, in dB and in words."""
        try:
            result = route.run(self.layers, self._input.to(self._device)).cpu()
        except Exception as error:  # A kernel that cannot build or launch here.
            if is_out_of_memory(error):
                raise
            return -math.inf, first_line(error)
        if not result.isfinite().all():
            return -math.inf, "values overflow"
        expected = self._expected
        if self._encode:
            score = decibels(result, expected, float(expected.max() - expected.min()))
        else:
            score = decibels(result.clamp(-1, 1), expected.clamp(-1, 1), 2.0)
        return score, f"{score:.0f} dB against the plain path"


def _probe(model: VQModel, encode: bool, compile: bool) -> Tensor:
    """A fixed input [1, C, H, W] on the CPU, part noise and part flat."""
    config, generator = model.config, torch.Generator().manual_seed(0)
    if encode:
        x = torch.rand(1, 3, 5 * config.stride, 3 * config.stride, generator=generator) * 2 - 1
        x[:, :, : config.stride] = 1.0
        return x
    side = 5  # An odd number of codes leaves a kernel's last tile partly filled.
    if compile:  # large enough for every block to be compiled and checked now
        side = max(side, math.isqrt(LARGEST_EAGER // min(config.widths[-1], 4 * config.ch)) + 1)
    codes = torch.randint(config.codebook_size, (1, side, side + 2), generator=generator)
    codes[:, :2] = int(codes[0, 0, 0])
    latents: Tensor = model.quantize(codes.to(model.quantize.embedding.weight.device))
    return latents.cpu()
