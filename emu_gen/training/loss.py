"""Cross-entropy over a large vocabulary, a chunk of rows at a time.

All the logits of one 1024×1024 picture would take 4.75 GB in float32. Here each chunk's gradient
is computed together with its loss, so that its logits can be dropped at once.
"""

from typing import Any

import torch
from torch import Tensor

CHUNK_ROWS = 256


def summed_cross_entropy(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """hidden [rows, width], head [vocabulary, width], targets [rows] -> their sum, in nats."""
    if torch.is_grad_enabled():
        return _ChunkedCrossEntropy.apply(hidden.to(head.dtype), head, targets)
    return _accumulate(hidden.to(head.dtype), head, targets, None, None)


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        hidden_gradient = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        head_gradient = torch.zeros_like(head) if ctx.needs_input_grad[1] else None
        ctx.gradients = hidden_gradient, head_gradient
        return _accumulate(hidden, head, targets, hidden_gradient, head_gradient)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # they are scaled in place, so a second backward pass would be wrong
        return *(one if one is None else one.mul_(upstream) for one in gradients), None


def _accumulate(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    hidden_gradient: Tensor | None,
    head_gradient: Tensor | None,
) -> Tensor:
    total = hidden.new_zeros((), dtype=torch.float32)
    for start in range(0, len(hidden), CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        loss, gradient = _chunk(hidden[rows], head, targets[rows, None])
        total += loss
        if hidden_gradient is not None:
            hidden_gradient[rows] = gradient @ head
        if head_gradient is not None:
            head_gradient.addmm_(gradient.T, hidden[rows])
        del gradient  # before the next chunk's logits are made
    return total


def _chunk(hidden: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss, and its gradient at the logits [rows, vocabulary]. Works in place."""
    if hidden.is_cuda and hidden.dtype != torch.float32:
        logits = torch.mm(hidden, head.T, out_dtype=torch.float32)
    else:
        logits = (hidden @ head.T).float()
    logits -= logits.amax(1, keepdim=True)
    chosen = logits.gather(1, targets)
    sums = logits.exp_().sum(1, keepdim=True)
    gradient = logits.div_(sums).scatter_add_(1, targets, torch.full_like(chosen, -1))
    return (sums.log() - chosen).sum(), gradient.to(head.dtype)
