"""A model of the time that a pass takes, for `--window auto` and for the docs' projections.

It reads no clock. In half precision another window rounds differently, so a window that followed
the times of the moment would make a seed unrepeatable. `tuning` gives it times that are stored.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from emu_gen.model.cache import slot_bytes
from emu_gen.model.config import ModelConfig
from emu_gen.model.cpu.processor import has_fused_kernels, instruction_set
from emu_gen.model.devices import KINDS, architecture, nvidia_capability
from emu_gen.model.linear import linear_bytes
from emu_gen.model.placement import Placement

# A matmul's speed against bfloat16. fp8 sums in float32, and integers are expanded on the way.
MATMUL_SPEED = {None: 1.0, "fp8": 1.4, "int8": 0.6, "int4": 0.6}


class Rates(NamedTuple):
    """What a device is assumed to sustain."""

    read: float  # bytes a second
    operations: float  # a second, in a matmul: in 16 bits on a GPU
    matmul_speed: Mapping[str | None, float] = MATMUL_SPEED
    launch: float = 3e-6  # seconds for a kernel in a graph to start and to drain


# By compute capability: about 80% of the data sheet's bandwidth, and 65 to 85% of its arithmetic.
GPU_RATES = {
    # A T4 is held back by its 70 watts. It has no graphs, and integers get no tensor cores.
    (7, 5): Rates(0.25e12, 25e12, MATMUL_SPEED | {"int8": 0.12, "int4": 0.12}, launch=15e-6),
    (8, 0): Rates(1.6e12, 240e12),
    (8, 6): Rates(0.8e12, 60e12),
    (8, 9): Rates(0.85e12, 130e12),
    (9, 0): Rates(2.6e12, 650e12),
    (10, 0): Rates(6.4e12, 1500e12),
    (12, 0): Rates(1.45e12, 170e12),
}
# By the beginning of the architecture's name, at a smaller share of the data sheet than NVIDIA's.
AMD_RATES = {
    "gfx908": Rates(0.85e12, 50e12),  # MI100
    "gfx90a": Rates(1.1e12, 100e12),  # MI210
    "gfx94": Rates(3.7e12, 550e12),  # MI300X
    "gfx95": Rates(5.6e12, 1100e12),  # MI350X
    "gfx110": Rates(0.67e12, 70e12),  # RX 7900 XTX
    "gfx11": Rates(0.2e12, 30e12),  # Ryzen AI Max
    "gfx12": Rates(0.45e12, 100e12),  # RX 9070 XT
}
# An M3 or M4 Pro. Nothing is fused, and torch's int4 kernel reads the weights again for each row.
APPLE_RATES = Rates(0.15e12, 4e12, MATMUL_SPEED | {"int4": 0.15}, launch=100e-6)
ATTENTION_SPEED = 0.45
LAUNCHES = {None: 13, "fp8": 18, "int8": 17, "int4": 19}  # a layer, counted by `make test-cuda`
SAMPLING_SECONDS = 0.7e-3  # with the wait for the host
# Fitted to `bench` on two cores of an EPYC. The operations are attention's, in float32.
CPU_KERNEL_RATES = Rates(30e9, 130e9)
VNNI_SPEED, NON_VNNI_SPEED = 4.5, 1.8  # of an integer matmul, against those operations


@dataclass(frozen=True)
class PassCost:
    """Seconds. A position and a cached token each stand for both guidance branches."""

    read: float  # the weights, once a pass
    multiply: float  # one position by the weights
    read_cache: float = 0.0  # one cached token
    attend: float = 0.0  # one position to one cached token
    per_pass: float = 0.0
    per_position: float = 0.0
    # Positions and the seconds that a pass of so many took with an empty cache, if they were timed.
    measured: tuple[tuple[int, float], ...] = ()

    def __call__(self, window: int, jobs: int = 1, context: int = 0) -> float:
        """For `jobs` that each feed `window` positions after `context` tokens."""
        positions = window * jobs
        attention = context * math.hypot(jobs * self.read_cache, positions * self.attend)
        if not self.measured:
            return self._assumed(positions) + attention
        counts, seconds = zip(*self.measured, strict=True)
        growth = max(self._assumed(positions) / self._assumed(counts[-1]), 1)  # beyond the widest
        return float(np.interp(positions, counts, seconds)) * growth + attention

    def _assumed(self, positions: int) -> float:
        # Within a kernel, reading and arithmetic overlap, and the longer one sets the pace.
        matmuls = math.hypot(self.read, positions * self.multiply)
        return matmuls + self.per_pass + positions * self.per_position


def pass_weights(config: ModelConfig) -> int:
    """The weights that a pass inside an image multiplies by."""
    layer = sum(math.prod(shape) for shape in config.layer_shapes().values())
    return config.all_layers * layer + math.prod(config.head_shapes()["code_head"])


def pass_weight_bytes(config: ModelConfig, placement: Placement) -> int:
    layer = sum(linear_bytes(shape, placement) for shape in config.layer_shapes().values())
    head = linear_bytes(config.head_shapes()["code_head"], placement, head=True)
    return config.all_layers * layer + head


def _rates_of(device: torch.device) -> Rates:
    """A card that is not listed gets the rates of NVIDIA's nearest older one, or of its oldest."""
    if not KINDS[device.type].cuda_api:
        return APPLE_RATES
    oldest = min(GPU_RATES)
    if capability := nvidia_capability(device):
        return GPU_RATES[max((one for one in GPU_RATES if one <= capability), default=oldest)]
    name = architecture(device)
    return next((AMD_RATES[one] for one in AMD_RATES if name.startswith(one)), GPU_RATES[oldest])


def pass_cost(config: ModelConfig, placement: Placement, rates: Rates | None = None) -> PassCost:
    """`rates` are those of the placement's device, unless they are given."""
    scheme = placement.quantize
    if placement.kind.wide:
        rates = rates or _rates_of(placement.device)
        operations = rates.operations / (10 if placement.dtype == torch.float32 else 1)
        matmul, attention = operations * rates.matmul_speed[scheme], operations * ATTENTION_SPEED
        read, per_position = rates.read, 0.0
        per_pass = config.all_layers * LAUNCHES[scheme] * rates.launch + SAMPLING_SECONDS
    elif has_fused_kernels(placement):
        instructions = instruction_set()
        assert instructions is not None
        read, attention = CPU_KERNEL_RATES.read, CPU_KERNEL_RATES.operations
        matmul = attention * (VNNI_SPEED if instructions.vnni else NON_VNNI_SPEED)
        per_pass, per_position = config.all_layers * 0.3e-3, config.codebook_size * 4e-9
    else:
        matmul = attention = 80e9 if placement.dtype == torch.float32 and not scheme else 40e9
        read, per_pass, per_position = (
            20e9,
            config.all_layers * 0.4e-3,
            config.codebook_size * 20e-9,
        )
    # Two branches, with a product and a sum for each weight. Attention has two matmuls.
    return PassCost(
        read=pass_weight_bytes(config, placement) / read,
        multiply=4 * pass_weights(config) / matmul,
        read_cache=2 * slot_bytes(config, placement) / read,
        attend=8 * config.all_layers * config.heads * config.head_size / attention,
        per_pass=per_pass,
        per_position=per_position,
    )
