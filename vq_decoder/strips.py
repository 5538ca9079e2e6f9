"""The low-memory path: each layer a strip of rows at a time, with one whole tensor alive.

A strip is computed with the neighbouring rows that its convs see, and every GroupNorm uses the
statistics of the whole picture, so the result is the ordinary one up to rounding, with no seams.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vq_decoder import fast, norm
from vq_decoder.blocks import Attention, Downsample, Head, Residual, Upsample

STRIP_VALUES = 2**24  # 64 MiB in float32
_FEWEST_ROWS = 4  # even, and no fewer than a residual block sees on either side

Step = Callable[[Tensor], Tensor]


def strip_rows(layer: nn.Module, breadth: int, values: int) -> int | None:
    """Rows of the input in one strip, or None for a layer that must see every position."""
    if isinstance(layer, Attention):
        return None
    width = max(max(m.weight.shape[:2]) for m in layer.modules() if isinstance(m, nn.Conv2d))
    growth = 4 if isinstance(layer, Upsample) else 1
    return max(_FEWEST_ROWS, values // (width * breadth * growth) // 2 * 2)


def run(layer: nn.Module, x: Tensor, rows: int) -> Tensor:
    """`layer(x)`, from `rows` rows of x [1, C, H, W] at a time. May overwrite x."""
    height = x.shape[2]
    match layer:
        case Residual():
            return _residual(layer, x, rows)
        case Upsample():
            kernels = fast.fold(layer.conv.weight, x.dtype)
            step = partial(fast.upsample, kernels, fast.bias_of(layer.conv))
            return _gather(_strips(step, x, rows, halo=1, scale=2), 2 * height)
        case Downsample():
            # An output row sees input rows 2i to 2i + 2, so only the last strip uses its padding.
            parts = (x[:, :, top : top + rows + 1] for top in range(0, height, rows))
            return _gather(
                (fast.conv(layer.conv, F.pad(p, (0, 1, 0, 1))) for p in parts), height // 2
            )
        case Head():
            affine = norm.measure([x], layer.norm.weight, layer.norm.bias)
            strips = _strips(lambda h: fast.conv(layer.conv, norm.apply(h, affine)), x, rows, 1)
            return _gather(strips, height)
        case nn.Conv2d():
            return _gather(_strips(partial(fast.conv, layer), x, rows, halo=1), height)
    raise TypeError(f"{type(layer).__name__} cannot run in strips")


def _residual(block: Residual, x: Tensor, rows: int) -> Tensor:
    """The first conv runs twice, once for its statistics alone, so its output is never whole."""
    first = norm.measure([x], block.norm1.weight, block.norm1.bias)

    def first_half(part: Tensor) -> Tensor:
        return fast.conv(block.conv1, norm.apply(part, first), bias=False)

    halves = _strips(first_half, x, rows, halo=1)
    second = norm.measure(halves, block.norm2.weight, block.norm2.bias, block.conv1.bias)

    def whole_block(part: Tensor) -> Tensor:
        h = fast.conv(block.conv2, norm.apply(first_half(part), second), bias=False)
        return fast.add_shortcut(block, part, h)

    strips = _strips(whole_block, x, rows, halo=2)
    if block.nin_shortcut is not None:
        return _gather(strips, x.shape[2])
    # Each strip is written one step late, once the next has read the rows that they share.
    waiting = next(strips)
    for target in x.split(rows, 2):
        following = next(strips, waiting)
        target.copy_(waiting)
        waiting = following
    return x


def _strips(step: Step, x: Tensor, rows: int, halo: int, scale: int = 1) -> Iterator[Tensor]:
    """`step(x)` in strips. Each reads `halo` more rows a side, which its zero padding spoils."""
    height = x.shape[2]
    for top in range(0, height, rows):
        start, end = max(top - halo, 0), min(top + rows, height)
        kept = slice((top - start) * scale, (end - start) * scale)
        yield step(x[:, :, start : end + halo])[:, :, kept]


def _gather(strips: Iterator[Tensor], height: int) -> Tensor:
    """Join strips as they come, in their own memory layout."""
    strip: Tensor | None = next(strips)
    assert strip is not None
    _, width, _, breadth = strip.shape
    layout = torch.channels_last if strip.stride(1) == 1 else torch.contiguous_format
    shape = (1, width, height, breadth)
    out = torch.empty(shape, dtype=strip.dtype, device=strip.device, memory_format=layout)
    top = 0
    while strip is not None:
        out[:, :, top : top + strip.shape[2]] = strip
        top += strip.shape[2]
        del strip
        strip = next(strips, None)
    return out
