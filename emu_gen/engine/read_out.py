"""What the head multiplies for each sampled token. It depends on the model, not on the method."""

from enum import IntEnum

import torch
from torch import Tensor

from emu_gen.model.transformer import Transformer


class Neighbours(IntEnum):
    """Which neighbours a code of a diagonal model has."""

    BOTH = 0
    LEFT = 1  # in the first row
    ABOVE = 2  # in the first column
    NONE = 3


def read_out(model: Transformer, states: Tensor, ends: Tensor, reads: Tensor) -> Tensor:
    """[draws, the head's inputs], for one guidance branch.

    `states` is the model's output. `ends` [draws] is the row after each draw's feed, and `reads`
    [draws, n] is `Draw.reads`.
    """
    if not model.vertical:  # A token is sampled from the hidden state of the token before it.
        return states[ends + reads[:, 0]]
    left_row, upper_row, neighbours = reads.unbind(1)
    width, neighbours = model.config.width, neighbours[:, None]
    left = states[ends + left_row, :width]
    vertical, raw = states[ends + upper_row, width:].chunk(2, dim=1)
    is_corner = neighbours == Neighbours.NONE
    above = torch.where(is_corner, raw, vertical)
    gate = torch.where(is_corner, model.gates.corner(left), model.gates.inside(left, above))
    gate = gate.masked_fill(neighbours == Neighbours.LEFT, 1)
    gate = gate.masked_fill(neighbours == Neighbours.ABOVE, 0)
    # The gated states for the horizontal head and for the vertical one.
    return torch.cat([gate * left, (1 - gate) * above], dim=1)
