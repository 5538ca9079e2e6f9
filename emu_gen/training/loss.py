"""Losses over a large vocabulary, a chunk of rows at a time.

All the logits of one 1024×1024 picture would take 4.75 GB in float32. Here each chunk's gradient
is computed together with its loss, so that its logits can be dropped at once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

CHUNK_ROWS = 256

# From a chunk's hidden states, the head and the chunk's targets: its summed loss, and the gradient
# at its logits [rows, vocabulary].
_Chunk = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def summed_cross_entropy(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """hidden [rows, width], head [vocabulary, width], targets [rows] -> their sum, in nats."""
    return _summed(hidden, head, targets, _cross_entropy)


def summed_divergence(hidden: Tensor, head: Tensor, teacher: Tensor) -> Tensor:
    """The sum of KL(teacher ‖ student) in nats, from the hidden states [rows, width] of both."""
    return _summed(hidden, head, teacher.to(head.dtype), _divergence)


def _summed(hidden: Tensor, head: Tensor, targets: Tensor, chunk: _Chunk) -> Tensor:
    if torch.is_grad_enabled():
        return _ChunkedLoss.apply(hidden.to(head.dtype), head, targets, chunk)
    return _accumulate(hidden.to(head.dtype), head, targets, chunk)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, chunk: _Chunk) -> Tensor:
        hidden_gradient = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        head_gradient = torch.zeros_like(head) if ctx.needs_input_grad[1] else None
        ctx.gradients = hidden_gradient, head_gradient
        return _accumulate(hidden, head, targets, chunk, hidden_gradient, head_gradient)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # they are scaled in place, so a second backward pass would be wrong
        return *(one if one is None else one.mul_(upstream) for one in gradients), None, None


def _accumulate(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    chunk: _Chunk,
    hidden_gradient: Tensor | None = None,
    head_gradient: Tensor | None = None,
) -> Tensor:
    total = hidden.new_zeros((), dtype=torch.float32)
    for start in range(0, len(hidden), CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        loss, gradient = chunk(hidden[rows], head, targets[rows])
        total += loss
        if hidden_gradient is not None:
            hidden_gradient[rows] = gradient @ head
        if head_gradient is not None:
            head_gradient.addmm_(gradient.T, hidden[rows])
        del gradient  # before the next chunk's logits are made
    return total


def _logits(hidden: Tensor, head: Tensor) -> Tensor:
    if hidden.is_cuda and hidden.dtype != torch.float32:
        return torch.mm(hidden, head.T, out_dtype=torch.float32)
    return (hidden @ head.T).float()


def _cross_entropy(hidden: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logits, targets = _logits(hidden, head), targets[:, None]
    logits -= logits.amax(1, keepdim=True)
    chosen = logits.gather(1, targets)
    sums = logits.exp_().sum(1, keepdim=True)
    gradient = logits.div_(sums).scatter_add_(1, targets, torch.full_like(chosen, -1))
    return (sums.log() - chosen).sum(), gradient.to(head.dtype)


def _divergence(hidden: Tensor, head: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    student_logs, teacher_logs = (_logits(one, head).log_softmax(1) for one in (hidden, teacher))
    wanted = teacher_logs.exp()
    loss = teacher_logs.sub_(student_logs).mul_(wanted).sum()
    return loss, student_logs.exp_().sub_(wanted).to(head.dtype)
