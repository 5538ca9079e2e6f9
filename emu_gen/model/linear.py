"""Matrix products. Quantising swaps `Dense` for another `Linear`."""

import torch
from torch import Tensor, nn

from emu_gen.model.placement import Placement


class Linear(nn.Module):
    """x [tokens, inputs] -> [tokens, outputs]. No row's result depends on another row."""

    def logits(self, x: Tensor) -> Tensor:
        """The product for a head: float32 in and out."""
        raise NotImplementedError


class Dense(Linear):
    weight: Tensor  # [outputs, inputs]

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.dtype == torch.float32:
            # For a few rows, the CPU's BLAS reads the weights once this way round, and once a
            # row the other way.
            return (self.weight @ x.T).T
        return nn.functional.linear(x, self.weight)

    def logits(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if x.is_cuda and x.dtype != torch.float32:
            # bfloat16 would round a logit of 20 to the nearest eighth.
            return torch.mm(x, self.weight.T, out_dtype=torch.float32)
        return self(x).float()


def make_linear(weight: Tensor, placement: Placement, *, head: bool = False) -> Linear:
    """From an unquantised `weight` [outputs, inputs] on any device."""
    return Dense(weight.to(placement.device, placement.dtype))
