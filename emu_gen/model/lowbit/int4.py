"""Getting the most from 16 levels, with no calibration data.

Devices add in different orders, so every sum here is of whole numbers that its dtype holds exactly.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_TICKS = 256  # to a step of plain rounding. 128 weights * 15 * (15 * 256) stays below 2**24
# How many steps the first guesses spread over a group's range. More than 15 clips its extremes.
_STARTS = (14.7, 15.3, 15.9, 16.5)
_ROUNDS = 2
_WIDEST_COLUMN = 16


def column_scales(chunks: Iterable[Tensor]) -> Tensor:
    """Float32 chunks of rows [rows, inputs] -> each column's relative size [1, inputs], bfloat16.

    Training leaves small weights where inputs are large, and there an error costs most. Dividing
    by these scales gives such columns a finer grid than their neighbours.
    """
    sums = []
    for chunk in chunks:
        sizes = chunk.abs()
        sizes = (sizes / sizes.amax(1, keepdim=True).clamp(min=1e-30)).mul_(2**16).round_()
        shares = sizes / sizes.sum(1, keepdim=True, dtype=torch.float64).clamp(min=1).float()
        sums.append(
            shares.mul_(2**30).round_().sum(0, dtype=torch.float64)
        )  # each row counts alike
    total = torch.stack(sums).sum(0, keepdim=True)
    relative = total * total.numel() / total.sum().clamp(min=1)
    return relative.float().clamp(1 / _WIDEST_COLUMN, _WIDEST_COLUMN).bfloat16()


def fit_groups(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """float32 [..., size] -> uint8 levels [..., size], and bfloat16 scale and zero [...].

    Alternates between rounding to a grid and fitting the grid to the levels by least squares. That
    has many local minima, so it starts from several grids and keeps each group's best.
    """
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    tick = ((high - low) * (1 / (15 * _TICKS))).clamp(min=1e-30)
    ticks = (groups - low).div_(tick).round_()
    best = _descend(ticks, _STARTS[0])
    for start in _STARTS[1:]:
        other = _descend(ticks, start)
        best = torch.where(other[0] > best[0], other, best)
    _, step, first = best
    scale, zero = (step * tick).bfloat16(), ((first + 8 * step) * tick + low).bfloat16()
    levels = (groups - zero.float()).div_(scale.float()).round_().clamp_(-8, 7).add_(8)
    return levels.to(torch.uint8), scale[..., 0], zero[..., 0]


def _descend(ticks: Tensor, start: float) -> Tensor:
    """[3, ..., 1]: the variance that the grid explains, its step, and its lowest value."""
    size, sum_ticks = ticks.shape[-1], ticks.sum(-1, keepdim=True)
    step = torch.full_like(sum_ticks, 15 * _TICKS / start)
    first = 7.5 * (_TICKS - step)
    for _ in range(_ROUNDS):
        levels = (ticks - first).div_(step).round_().clamp_(0, 15)
        sum_levels = levels.sum(-1, keepdim=True)
        covariance = size * (levels * ticks).sum(-1, keepdim=True) - sum_levels * sum_ticks
        variance = size * levels.mul_(levels).sum(-1, keepdim=True) - sum_levels * sum_levels
        step = (covariance / variance.clamp(min=1)).clamp(min=1)  # a group may be constant
        first = (sum_ticks - step * sum_levels) * (1 / size)
    return torch.stack([step * covariance, step, first])
