"""GroupNorm for inference, of one picture [1, C, H, W], in either memory layout."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vq_decoder.config import EPSILON, GROUPS

# Values in each step: few enough to stay in a CPU's cache, or enough to repay a kernel launch.
_CPU_STEP, _DEVICE_STEP = 2**18, 2**24

Affine = tuple[Tensor, Tensor]


def normalise(
    x: Tensor, norm: nn.GroupNorm, *, fused: bool, offset: Tensor | None = None, silu: bool = True
) -> Tensor:
    """`norm(x + offset)`, then SiLU. `offset` [C] is the bias that the conv before left out."""
    # The compiler sees one opaque operator. Eager code skips it, since calling it imports Dynamo.
    function = _operator if torch.compiler.is_compiling() else _group_norm
    return function(x, norm.weight, norm.bias, offset, silu, fused)


def measure(
    pieces: Iterable[Tensor], weight: Tensor, bias: Tensor, offset: Tensor | None = None
) -> Affine:
    """The scale and shift [C, 1, 1] that normalise the tensor whose rows are `pieces`.

    PyTorch's channels-last GroupNorm on CPU keeps one running float32 sum over all pixels, which
    drifts by several levels on a large flat picture. Means and squared deviations merge exactly.
    """
    counts, means, squares = [], [], []
    for piece in pieces:
        for rows in _steps(piece):
            counts.append(rows.shape[2] * rows.shape[3])
            means.append(rows.mean((0, 2, 3), dtype=torch.float32))
            squares.append((rows - means[-1][:, None, None]).square_().sum((0, 2, 3)))
        del piece, rows
    added = torch.zeros_like(bias) if offset is None else offset
    # [steps, groups, channels of a group]
    mean = (torch.stack(means) + added).view(len(counts), GROUPS, -1)
    square = torch.stack(squares).view_as(mean)
    count = torch.tensor(counts).to(mean, non_blocking=mean.is_cuda).view(-1, 1, 1)
    total = sum(counts) * mean.shape[2]
    group_mean = (mean * count).sum((0, 2))[:, None] / total
    variance = (square + count * (mean - group_mean).square()).sum((0, 2))[:, None] / total
    scale = weight.view(GROUPS, -1) * torch.rsqrt(variance + EPSILON)
    shift = bias.view(GROUPS, -1) + (added.view(GROUPS, -1) - group_mean) * scale
    return scale.view(-1, 1, 1), shift.view(-1, 1, 1)


def apply(x: Tensor, affine: Affine, silu: bool = True) -> Tensor:
    scale, shift = affine
    out = torch.empty_like(x)
    for source, target in zip(_steps(x), _steps(out), strict=True):
        torch.addcmul(shift, source, scale, out=target)  # computed in float32
        if silu:
            F.silu(target, inplace=True)
    return out


def _steps(x: Tensor) -> tuple[Tensor, ...]:
    values = _CPU_STEP if x.is_cpu else _DEVICE_STEP
    return x.split(max(1, values // (x.shape[1] * x.shape[3])), 2)


def _group_norm(
    x: Tensor, weight: Tensor, bias: Tensor, offset: Tensor | None, silu: bool, fused: bool
) -> Tensor:
    if fused:
        from vq_decoder import kernels

        return kernels.group_norm(x, weight, bias, offset, silu)
    return apply(x, measure([x], weight, bias, offset), silu)


@torch.library.custom_op("vq_decoder::group_norm", mutates_args=())
def _operator(
    x: Tensor, weight: Tensor, bias: Tensor, offset: Tensor | None, silu: bool, fused: bool
) -> Tensor:
    x = x.contiguous(memory_format=torch.channels_last)
    return _group_norm(x, weight, bias, offset, silu, fused)


@_operator.register_fake
def _(x: Tensor, *rest: object) -> Tensor:
    return torch.empty_like(x, memory_format=torch.channels_last)
