"""The Muon optimiser, which reaches a given loss here in far fewer steps than Adam alone."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class Muon:
    """Orthogonalised momentum for the hidden matrices, and Adam for everything else.

    `torch.optim.Muon` works in bfloat16, which most CPUs emulate, and takes no convolutions.
    """

    def __init__(
        self, matrices: Iterable[nn.Parameter], others: Iterable[nn.Parameter], rate: float
    ) -> None:
        self.rate = rate
        self.momenta = {matrix: torch.zeros_like(matrix) for matrix in matrices}
        rest = [parameter for parameter in others if parameter not in self.momenta]
        self.adam = torch.optim.Adam(rest, betas=(0.9, 0.98), fused=True)

    @torch.no_grad()
    def step(self, step: int, steps: int) -> None:
        """Applies and clears the gradients. The rate rises briefly, holds, then falls to zero."""
        rate = self.rate * min((step + 1) / 40, 1, (1 - step / steps) / 0.6)
        group = self.adam.param_groups[0]
        group["lr"] = rate / 2
        nn.utils.clip_grad_norm_([*self.momenta, *group["params"]], 1.0)
        self.adam.step()
        self.adam.zero_grad()
        for matrix, momentum in self.momenta.items():
            assert matrix.grad is not None
            momentum.lerp_(matrix.grad, 0.1)
            update = _orthogonalise(matrix.grad.lerp(momentum, 0.9).flatten(1))
            matrix.mul_(1 - 0.03 * rate).sub_(update.reshape(matrix.shape), alpha=rate)
            matrix.grad = None


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Newton-Schulz steps that bring every singular value near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix
