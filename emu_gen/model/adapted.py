"""A quantised matrix with a LoRA update beside it."""

from torch import Tensor, nn
from torch.nn.functional import linear

from emu_gen.model.linear import Linear


class AdaptedLinear(Linear):
    """Merging the update would mean quantising the matrix a second time, which adds error."""

    base: Linear
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank], with the scale multiplied in

    def __init__(self, base: nn.Module, a: Tensor, b: Tensor) -> None:
        super().__init__()
        self.add_module("base", base)
        self.register_buffer("a", a)
        self.register_buffer("b", b)

    def forward(self, x: Tensor, partners: Tensor | None = None) -> Tensor:
        return self.base(x, partners) + self._update(x)

    def logits(self, x: Tensor) -> Tensor:
        return self.base.logits(x) + self._update(x.to(self.a.dtype))

    def _update(self, x: Tensor) -> Tensor:
        return linear(linear(x, self.a), self.b)
