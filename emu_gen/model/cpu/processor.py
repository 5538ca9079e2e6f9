"""Which vector instructions this processor has, and so whether the kernels can run on it."""

import platform
import sys
from functools import cache
from typing import NamedTuple

import torch

from emu_gen.model.cpu import openmp
from emu_gen.model.placement import Placement


class InstructionSet(NamedTuple):
    name: str
    features: tuple[str, ...]  # as LLVM spells them
    lanes: int  # 32-bit numbers in a register
    vnni: bool  # whether one instruction multiplies four pairs of bytes and adds them up


_AVX2 = ("avx2", "fma", "popcnt")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# The fastest comes first.
INSTRUCTION_SETS = (
    InstructionSet("AVX-512 VNNI", (*_AVX512, "avx512vnni"), 16, True),
    InstructionSet("AVX-VNNI", (*_AVX2, "avxvnni"), 8, True),
    InstructionSet("AVX-512", _AVX512, 16, False),
    InstructionSet("AVX2", _AVX2, 8, False),
)


@cache
def supported() -> tuple[InstructionSet, ...]:
    is_x86 = (sys.platform, platform.machine()) in (("linux", "x86_64"), ("win32", "AMD64"))
    if not is_x86 or not openmp.is_available():
        return ()
    from llvmlite import binding

    has = binding.get_host_cpu_features()
    return tuple(one for one in INSTRUCTION_SETS if all(map(has.get, one.features)))


@cache
def instruction_set() -> InstructionSet | None:
    """The best one that the processor has, or None where the kernels cannot run."""
    return next(iter(supported()), None)


def has_fused_kernels(placement: Placement) -> bool:
    """Whether attention, top-k and the small operations have kernels, beside the products."""
    suits = placement.quantize in ("int8", "int4") and placement.dtype == torch.float32
    return suits and placement.device.type == "cpu" and instruction_set() is not None
