"""Float32 products on the CPU. For a few rows, `F.linear` reads the weights once for each."""

import torch
from torch import Tensor

_TUNED = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
_LARGE = 2**19  # weights; fewer stay in the cache, where a second reading is free
_BLOCK = 4  # outputs


def cpu_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """x [rows, inputs], weight [outputs, inputs] -> [rows, outputs]."""
    if _TUNED and weight.numel() >= _LARGE and weight.shape[0] % _BLOCK == 0:
        return _large(x, weight)
    return (weight @ x.T).T


# An op of its own, so that the choice by the number of rows is hidden from the compiler.
@torch.library.custom_op("emu_gen::cpu_matmul", mutates_args=())
def _large(x: Tensor, weight: Tensor) -> Tensor:
    x = x.contiguous()
    if len(x) > 4:
        # oneDNN copies its second operand into a layout of its own, so that must be the small one.
        return torch.ops.mkldnn._linear_pointwise(weight, x, None, "none", [], "").T.contiguous()
    # A batch of thin products, each of whose weights is still in the cache for the next row. Its
    # outputs lie far apart, which gives the prefetcher several long streams to follow.
    blocks = weight.unflatten(0, (_BLOCK, -1)).permute(1, 2, 0)  # [blocks, inputs, _BLOCK]
    return torch.bmm(x.expand(len(blocks), -1, -1), blocks).permute(1, 2, 0).flatten(1).contiguous()


@_large.register_fake
def _(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]))
