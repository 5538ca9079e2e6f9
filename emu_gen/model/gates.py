"""FlashAR's gates, which weigh what a code's left and upper neighbours say of it."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from emu_gen.model.config import ModelConfig


class Gates(nn.Module):
    """Each gives the left neighbour's share [rows, 1], in float32. They are never quantised."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor
    corner_weight: Tensor
    corner_bias: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        for name, shape in config.gate_shapes().items():
            self.register_buffer(name, torch.empty(shape, device="meta"))

    def inside(self, left: Tensor, above: Tensor) -> Tensor:
        """Both are hidden states [rows, width]."""
        hidden = silu(
            linear(torch.cat([left, above], 1).to(self.hidden.dtype), self.hidden).float()
        )
        return _sigmoid_of_linear(hidden, self.weight, self.bias)

    def corner(self, state: Tensor) -> Tensor:
        """For a picture's first code, from the hidden state of the token before the picture."""
        return _sigmoid_of_linear(state, self.corner_weight, self.corner_bias)


def _sigmoid_of_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return ((x * weight).sum(1, keepdim=True) + bias).sigmoid()
