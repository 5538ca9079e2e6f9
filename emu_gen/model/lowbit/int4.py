"""Choosing the 16 evenly spaced values of each int4 group."""

import torch
from torch import Tensor


def fit_groups(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """float32 [..., size] -> uint8 levels [..., size], and bfloat16 scale and zero [...]."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scale = ((high - low) * (1 / 15)).clamp(min=1e-30).bfloat16()
    zero = (low + 8 * scale.float()).bfloat16()
    levels = ((groups - zero.float()) / scale.float()).round_().clamp_(-8, 7).add_(8)
    return levels.to(torch.uint8), scale[..., 0], zero[..., 0]
