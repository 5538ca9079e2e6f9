"""Inference versions of the layers, for one picture [1, C, H, W], with less work and memory.

These functions read the plain modules' float32 weights and cast them to the precision of `x` as
they go. That costs one more read of the weights, and saves holding a second copy.
"""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vq_decoder.blocks import Attention, Downsample, Head, Residual, Upsample, attend
from vq_decoder.norm import normalise


def run(layer: nn.Module, x: Tensor, fused: bool) -> Tensor:
    match layer:
        case Residual():
            return residual(layer, x, fused)
        case Attention():
            return attention(layer, x, fused)
        case Upsample():
            return upsample(fold(layer.conv.weight, x.dtype), bias_of(layer.conv), x)
        case Downsample():
            return conv(layer.conv, F.pad(x, (0, 1, 0, 1)))
        case Head():
            return conv(layer.conv, normalise(x, layer.norm, fused=fused))
        case nn.Conv2d():
            return conv(layer, x)
    raise TypeError(f"no fast path for {type(layer).__name__}")


def bias_of(layer: nn.Conv2d) -> Tensor:
    assert layer.bias is not None
    return layer.bias


def conv(layer: nn.Conv2d, x: Tensor, bias: bool = True) -> Tensor:
    """On a GPU the bias is a pass of its own, so callers that can add it later leave it out."""
    added = bias_of(layer).to(x.dtype) if bias else None
    return F.conv2d(x, layer.weight.to(x.dtype), added, layer.stride, layer.padding)


def _unbiased(layer: nn.Conv2d, x: Tensor) -> Tensor:
    return conv(layer, x, bias=False)


def residual(
    block: Residual,
    x: Tensor,
    fused: bool,
    conv3x3: Callable[[nn.Conv2d, Tensor], Tensor] = _unbiased,
) -> Tensor:
    # One name for every step, so that no more than three tensors are alive, x included.
    h = normalise(x, block.norm1, fused=fused)
    h = conv3x3(block.conv1, h)
    h = normalise(h, block.norm2, fused=fused, offset=block.conv1.bias)
    h = conv3x3(block.conv2, h)
    return add_shortcut(block, x, h)


def add_shortcut(block: Residual, x: Tensor, h: Tensor) -> Tensor:
    """Add the block's input and the remaining biases to `h`, in place."""
    bias = bias_of(block.conv2)
    if block.nin_shortcut is not None:
        x = conv(block.nin_shortcut, x, bias=False)
        bias = bias + bias_of(block.nin_shortcut)
    return h.add_(x).add_(bias.to(h.dtype)[:, None, None])


def attention(block: Attention, x: Tensor, fused: bool) -> Tensor:
    h = normalise(x, block.norm, fused=fused, silu=False)
    h = attend(conv(block.q, h), conv(block.k, h), conv(block.v, h))
    # The sum takes the memory layout of its first term.
    return x + conv(block.proj_out, h)


def fold(weight: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """A 3x3 kernel that follows nearest x2, as four 2x2 kernels at the low resolution.

    Two of the three taps in each direction see the same source pixel, so their weights add up:
    the last two for an even output row or column, the first two for an odd one.
    """

    def merge(taps: Tensor, dim: int, odd: int) -> Tensor:
        merged = (taps[:, :, ::2] if dim == 2 else taps[:, :, :, ::2]).clone()
        merged.select(dim, 1 - odd).add_(taps.select(dim, 1))
        return merged

    by_row = (merge(weight, 2, row) for row in (0, 1))
    return [merge(taps, 3, column).to(dtype) for taps in by_row for column in (0, 1)]


def upsample(kernels: list[Tensor], bias: Tensor, x: Tensor) -> Tensor:
    """Nearest x2 and a 3x3 conv, at 4/9 of the work, from the kernels of `fold`."""
    _, width, height, breadth = x.shape
    out = x.new_empty(1, 2 * height, 2 * breadth, width).permute(0, 3, 1, 2)
    bias = bias.to(x.dtype)[:, None, None]
    for (row, column), kernel in zip(itertools.product((0, 1), repeat=2), kernels, strict=True):
        part = F.conv2d(x, kernel, padding=1)[:, :, row : row + height, column : column + breadth]
        torch.add(part, bias, out=out[:, :, row::2, column::2])
        del part
    return out
