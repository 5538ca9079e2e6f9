"""A matrix with a LoRA update beside it."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from emu_gen.model.linear import Linear
from emu_gen.model.placement import Placement


class AdaptedLinear(Linear):
    """For an update that is switched, or whose matrix would have to be quantised a second time."""

    base: Linear
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank], with the scale multiplied in

    def __init__(self, base: nn.Module, a: Tensor, b: Tensor) -> None:
        super().__init__()
        self.add_module("base", base)
        self.register_buffer("a", a)
        self.register_buffer("b", b)

    @classmethod
    def empty(
        cls, base: nn.Module, shape: tuple[int, ...], rank: int, placement: Placement
    ) -> "AdaptedLinear":
        """`shape` is that of `base`: [outputs, inputs]."""
        empty = partial(torch.empty, dtype=placement.dtype, device=placement.device)
        return cls(base, empty(rank, shape[1]), empty(shape[0], rank))

    def forward(self, x: Tensor, partners: Tensor | None = None) -> Tensor:
        return self.base(x, partners) + self._update(x)

    def logits(self, x: Tensor) -> Tensor:
        return self.base.logits(x) + self._update(x.to(self.a.dtype))

    def _update(self, x: Tensor) -> Tensor:
        return linear(linear(x, self.a), self.b)
