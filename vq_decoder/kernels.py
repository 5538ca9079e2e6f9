"""GroupNorm and SiLU in one, for channels-last tensors. Importing this module needs Triton.

PyTorch's CUDA GroupNorm copies a channels-last tensor to channels-first and gives each group one
block, which leaves most of a card idle. Here every block reads whole pixels, and the tensor is read
twice and written once, the previous conv's bias and the SiLU included.

Statistics are float32, and merged as means and squared deviations (Chan et al.), because the mean
of squares minus the squared mean cancels when a group's mean is large beside its spread.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vq_decoder.config import EPSILON, GROUPS

_TILE = 4096  # values that a block holds at once
_SPANS = 512  # blocks that gather statistics: a few for each multiprocessor of a large card


# The sizes are not specialised on, so that a new picture size compiles nothing.
@triton.jit(do_not_specialize=["pixels", "span"])
def _measure_spans(  # type: ignore[no-untyped-def]
    x, means, squares, pixels, span, WIDTH: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr
):
    """x [pixels, WIDTH] -> each span's mean and sum of squared deviations, [spans, WIDTH]."""
    index = tl.program_id(0)
    start = index * span
    end = tl.minimum(start + span, pixels)
    channel = tl.arange(0, LANES)
    # Welford's update in each cell of the tile, so that the loop needs no reduction.
    count = tl.zeros([ROWS, 1], tl.float32)
    mean = tl.zeros([ROWS, LANES], tl.float32)
    square = tl.zeros([ROWS, LANES], tl.float32)
    for first in range(start, end, ROWS):
        pixel = (first + tl.arange(0, ROWS))[:, None]
        inside = (pixel < end) & (channel < WIDTH)[None, :]
        value = tl.load(x + pixel.to(tl.int64) * WIDTH + channel[None, :], inside, 0.0)
        value = value.to(tl.float32)
        count += (pixel < end).to(tl.float32)
        delta = tl.where(inside, value - mean, 0.0)
        mean += delta * (1.0 / tl.maximum(count, 1.0))
        square += delta * (value - mean)
    span_mean = tl.sum(mean * count, 0) / (end - start)
    apart = mean - span_mean[None, :]
    span_square = tl.sum(square + count * apart * apart, 0)
    tl.store(means + index * WIDTH + channel, span_mean, channel < WIDTH)
    tl.store(squares + index * WIDTH + channel, span_square, channel < WIDTH)


@triton.jit(do_not_specialize=["pixels", "span"])
def _merge_spans(  # type: ignore[no-untyped-def]
    means,
    squares,
    offset,
    weight,
    bias,
    affine,
    pixels,
    span,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    LANES: tl.constexpr,
    SPANS: tl.constexpr,
    EPS: tl.constexpr,
):
    """One group's statistics -> its channels' scale and shift, in affine [2, WIDTH]."""
    used = tl.arange(0, LANES) < GROUP
    channel = tl.program_id(0) * GROUP + tl.arange(0, LANES)
    index = tl.arange(0, SPANS)[:, None]
    count = tl.minimum(pixels - index * span, span)
    inside = (count > 0) & used[None, :]
    share = tl.where(inside, count.to(tl.float32), 0.0)
    total = tl.sum(share)
    added = tl.load(offset + channel, used, 0.0)
    mean = tl.load(means + index * WIDTH + channel[None, :], inside, 0.0) + added[None, :]
    square = tl.load(squares + index * WIDTH + channel[None, :], inside, 0.0)
    group_mean = tl.sum(mean * share) / total
    apart = mean - group_mean
    variance = tl.sum(square + share * apart * apart) / total
    scale = tl.load(weight + channel, used, 0.0) / tl.sqrt_rn(variance + EPS)
    shift = tl.load(bias + channel, used, 0.0) + (added - group_mean) * scale
    tl.store(affine + channel, scale, used)
    tl.store(affine + WIDTH + channel, shift, used)


@triton.jit(do_not_specialize=["pixels"])
def _apply(  # type: ignore[no-untyped-def]
    x,
    affine,
    out,
    pixels,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    SILU: tl.constexpr,
):
    pixel = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    channel = tl.arange(0, LANES)[None, :]
    inside = (pixel < pixels) & (channel < WIDTH)
    scale = tl.load(affine + channel, channel < WIDTH, 0.0)
    shift = tl.load(affine + WIDTH + channel, channel < WIDTH, 0.0)
    value = tl.load(x + pixel * WIDTH + channel, inside, 0.0).to(tl.float32) * scale + shift
    if SILU:
        value = value * tl.sigmoid(value)
    tl.store(out + pixel * WIDTH + channel, value.to(out.dtype.element_ty), inside)


def group_norm(
    x: Tensor, weight: Tensor, bias: Tensor, offset: Tensor | None, silu: bool
) -> Tensor:
    """GroupNorm of `x + offset`, then SiLU if asked.

    x [1, C, H, W] in any precision; weight, bias and offset [C] in float32.
    """
    x = x.contiguous(memory_format=torch.channels_last)
    _, width, height, breadth = x.shape
    pixels, group = height * breadth, width // GROUPS
    lanes = triton.next_power_of_2(width)
    rows = max(1, _TILE // lanes)
    # At least four tiles, so that the loop over a span also runs on the trial's small probe.
    span = max(4, triton.cdiv(pixels, _SPANS * rows)) * rows
    means, squares = x.new_empty((2, _SPANS, width), dtype=torch.float32)
    affine = x.new_empty((2, width), dtype=torch.float32)
    out = torch.empty_like(x, memory_format=torch.channels_last)
    offset = torch.zeros_like(bias) if offset is None else offset
    # Triton launches on the current device, whichever one holds the tensors.
    with torch.cuda.device_of(x):
        _measure_spans[(triton.cdiv(pixels, span),)](
            x, means, squares, pixels, span, width, rows, lanes, num_warps=8
        )
        _merge_spans[(GROUPS,)](
            *(means, squares, offset, weight, bias, affine, pixels, span),
            *(width, group, triton.next_power_of_2(group), _SPANS, EPSILON),
            num_warps=8,
        )
        _apply[(triton.cdiv(pixels, rows),)](x, affine, out, pixels, width, rows, lanes, silu)
    return out
