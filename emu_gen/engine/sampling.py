"""Sampling as argmax(score + noise), with noise that depends on seed, position and id alone.

So a token is a function of the tokens before it, whichever pass, batch or device samples it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from emu_gen.model.devices import with_float64

NOT_FINITE = -1  # sampled from a row whose scores overflowed
BLOCK = 2048  # ids that get their noise together, where there is no top-k
_AT_ONCE = 2**18  # scores that plain code adds noise to in one step, within a CPU's cache

TopK = Callable[[Tensor, int], tuple[Tensor, Tensor]]
BestOfBlocks = Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]

SPLITMIX = _STEP, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_BITS = 2**64 - 1
_COLDEST = 1e-30  # the lowest temperature that is divided by


@dataclass(frozen=True)
class Sampling:
    top_k: int
    top_p: float = 1.0
    temperature: float = 1.0


def _signed(value: int) -> int:
    return value - (value >> 63 << 64)


def _mix(value: int) -> int:
    value = (value ^ value >> 30) * _FIRST & _BITS
    value = (value ^ value >> 27) * _SECOND & _BITS
    return value ^ value >> 31


def noise_key(seed: int, position: int) -> int:
    """The seed is mixed first, or the next seed would repeat this one's noise a position later."""
    return _signed(_mix(_mix(seed + _STEP & _BITS) + (position + 1) * _STEP & _BITS))


def _shift(values: Tensor, bits: int) -> Tensor:
    return (values >> bits) & (_BITS >> bits)  # `>>` alone would copy the sign bit


def gumbel(keys: Tensor, ids: Tensor) -> Tensor:
    """keys [rows] and ids [rows, k] or [k], both int64 -> noise [rows, k]."""
    x = keys[:, None] + ids * _signed(_STEP)
    x = (x ^ _shift(x, 30)) * _signed(_FIRST)
    x = (x ^ _shift(x, 27)) * _signed(_SECOND)
    return gumbel_from_bits(x)


def gumbel_from_bits(bits: Tensor) -> Tensor:
    # 23 bits and a half are exact in float32, so the uniform is never 0 or 1.
    uniform = (_shift(bits, 41).float() + 0.5) / 2**23
    return -(-uniform.log()).log()


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return scores.topk(k, sorted=False)


def best_of_blocks(
    scores: Tensor, keys: Tensor, peaks: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """The largest `(score - peak) / temperature + noise` of each block of ids, and its id.

    scores [rows, ids], keys [rows] and peaks [rows] -> two of [rows, blocks].
    """
    rows, width = scores.shape
    step, found = BLOCK * max(1, _AT_ONCE // (rows * BLOCK)), []
    for first in range(0, width, step):
        ids = torch.arange(first, min(first + step, width), device=scores.device)
        noisy = (scores[:, first : first + step] - peaks[:, None]) / temperature + gumbel(keys, ids)
        noisy = pad(noisy, (0, -len(ids) % BLOCK), value=-torch.inf)
        best, place = noisy.view(rows, -1, BLOCK).max(2)
        found.append((best, ids[::BLOCK] + place))
    best, ids = (torch.cat(parts, 1) for parts in zip(*found, strict=True))
    return best, ids


class SamplingKernels(NamedTuple):
    """The two steps that a device may have faster code for."""

    top_k: TopK = top_k
    best_of_blocks: BestOfBlocks = best_of_blocks


PLAIN = SamplingKernels()


def candidates(scores: Tensor, sampling: Sampling, top_k: TopK = top_k) -> tuple[Tensor, Tensor]:
    """Temperature, top-k and top-p. scores [rows, ids] -> the kept scores and ids, [rows, k]."""
    k = min(sampling.top_k, scores.shape[1]) if sampling.temperature else 1
    kept, ids = top_k(scores, k) if sampling.top_p == 1 else scores.topk(k)
    if k > 1 and sampling.temperature != 1:
        # Subtract the largest score first, so that a tiny temperature cannot overflow.
        kept = (kept - kept.amax(1, keepdim=True)) / max(sampling.temperature, _COLDEST)
    if sampling.top_p < 1:
        # A GPU's running sum has no fixed order in float32.
        shares = kept.to(with_float64(kept.device)).double().softmax(1)
        is_cut = shares.cumsum(1) - shares >= sampling.top_p
        kept = kept.masked_fill(is_cut.to(kept.device), -torch.inf)
    return kept, ids


def sample(
    scores: Tensor, keys: Tensor, sampling: Sampling, kernels: SamplingKernels = PLAIN
) -> Tensor:
    """scores [rows, ids] in float32 and keys [rows] -> ids [rows]. No host sync."""
    temperature = sampling.temperature
    if sampling.top_k >= scores.shape[1] and sampling.top_p == 1 and temperature:
        # Every id is a candidate. Noise for them all at once would move 2 GB for 64 rows.
        peaks = scores.new_zeros(len(scores)) if temperature == 1 else scores.amax(1)
        noisy, ids = kernels.best_of_blocks(scores, keys, peaks, max(temperature, _COLDEST))
    else:
        kept, ids = candidates(scores, sampling, kernels.top_k)
        noisy = kept + gumbel(keys, ids)
    best, place = noisy.max(1, keepdim=True)
    return ids.gather(1, place).masked_fill(~best.isfinite(), NOT_FINITE)[:, 0]


def log_probabilities(scores: Tensor, ids: Tensor) -> Tensor:
    """scores [rows, ids] and one id of each row [rows] -> [rows]. `NOT_FINITE` counts as id 0."""
    return scores.log_softmax(1).gather(1, ids[:, None].clamp(min=0))[:, 0]
