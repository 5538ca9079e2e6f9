"""Sampling as argmax(score + noise), with noise that depends on seed, position and id alone.

So a token is a function of the tokens before it, whichever pass, batch or device samples it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

NOT_FINITE = -1  # sampled from a row whose scores overflowed
TopK = Callable[[Tensor, int], tuple[Tensor, Tensor]]  # a faster `topk(k, sorted=False)`

# SplitMix64's constants.
_STEP, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_BITS = 2**64 - 1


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
    """keys [rows] and ids [rows, k], both int64 -> noise [rows, k]."""
    x = keys[:, None] + ids * _signed(_STEP)
    x = (x ^ _shift(x, 30)) * _signed(_FIRST)
    x = (x ^ _shift(x, 27)) * _signed(_SECOND)
    return gumbel_from_bits(x)


def gumbel_from_bits(bits: Tensor) -> Tensor:
    # 23 bits and a half are exact in float32, so the uniform is never 0 or 1.
    uniform = (_shift(bits, 41).float() + 0.5) / 2**23
    return -(-uniform.log()).log()


def candidates(
    scores: Tensor, sampling: Sampling, top_k: TopK | None = None
) -> tuple[Tensor, Tensor]:
    """Temperature, top-k and top-p. scores [rows, ids] -> the kept scores and ids, [rows, k]."""
    k = min(sampling.top_k, scores.shape[1]) if sampling.temperature else 1
    if k == scores.shape[1] and sampling.top_p == 1:
        kept, ids = scores, torch.arange(k, device=scores.device).expand_as(scores)
    elif top_k is not None and sampling.top_p == 1:
        kept, ids = top_k(scores, k)
    else:
        kept, ids = scores.topk(k, sorted=sampling.top_p < 1)
    if k > 1 and sampling.temperature != 1:
        # Subtract the largest score first, so that a tiny temperature cannot overflow.
        kept = (kept - kept.amax(1, keepdim=True)) / max(sampling.temperature, 1e-30)
    if sampling.top_p < 1:
        shares = kept.double().softmax(1)  # a GPU's running sum has no fixed order in float32
        kept = kept.masked_fill(shares.cumsum(1) - shares >= sampling.top_p, -torch.inf)
    return kept, ids


def sample(scores: Tensor, keys: Tensor, sampling: Sampling, top_k: TopK | None = None) -> Tensor:
    """scores [rows, ids] in float32 and keys [rows] -> ids [rows]. No host sync."""
    kept, ids = candidates(scores, sampling, top_k)
    best, place = (kept + gumbel(keys, ids)).max(1, keepdim=True)
    return ids.gather(1, place).masked_fill(~best.isfinite(), NOT_FINITE)[:, 0]


def log_probabilities(scores: Tensor, ids: Tensor) -> Tensor:
    """scores [rows, ids] and one id of each row [rows] -> [rows]. `NOT_FINITE` counts as id 0."""
    return scores.log_softmax(1).gather(1, ids[:, None].clamp(min=0))[:, 0]
