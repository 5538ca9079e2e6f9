"""What the trial of a fast path gives, here and in emu_gen: one kind of result, and no crash."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from vq_decoder.compiling import first_line
from vq_decoder.memory import is_out_of_memory


class Verdict(NamedTuple):
    """A path that has not passed is not used."""

    name: str
    passed: bool
    detail: str


def attempt(name: str, trial: Callable[[], tuple[bool, str]]) -> Verdict:
    """A trial that raises has failed, unless memory ran out, which says nothing of the path."""
    try:
        return Verdict(name, *trial())
    except Exception as error:  # A missing compiler, Triton or driver feature has no one class.
        if is_out_of_memory(error):
            raise
        return Verdict(name, False, first_line(error))


def decibels(result: Tensor, expected: Tensor, peak: float) -> float:
    """Peak signal-to-noise ratio, 200 for identical tensors."""
    error = float((result.float() - expected.float()).square().mean()) / (peak or 1.0) ** 2
    return -10 * math.log10(max(error, 1e-20))
