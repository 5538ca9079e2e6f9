"""Matrix products. Quantising swaps `Dense` for another `Linear`."""

import math

import torch
from torch import Tensor, nn

from emu_gen.errors import OptionError
from emu_gen.model.devices import why_no_fp8
from emu_gen.model.kernels.cpu_matmul import cpu_matmul
from emu_gen.model.lowbit.formats import Parts, format_of, matrix_shape, quantize, stored_shapes
from emu_gen.model.lowbit.trial import choose_product
from emu_gen.model.placement import Placement
from vq_decoder.trial import Verdict


class Linear(nn.Module):
    """x [tokens, inputs] -> [tokens, outputs].

    `partners` [tokens] may give a conditional row the row of the same token in the unconditional
    branch, for `products.by_difference`. No row's result depends on any other row.
    """

    def logits(self, x: Tensor) -> Tensor:
        """The product for a head: float32 in and out."""
        raise NotImplementedError


class Dense(Linear):
    weight: Tensor  # [outputs, inputs]

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)

    def forward(self, x: Tensor, partners: Tensor | None = None) -> Tensor:
        if x.is_cpu and x.dtype == torch.float32:
            return cpu_matmul(x, self.weight)
        return nn.functional.linear(x, self.weight)

    def logits(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if x.is_cuda and x.dtype != torch.float32:
            # bfloat16 would round a logit of 20 to the nearest eighth.
            return torch.mm(x, self.weight.T, out_dtype=torch.float32)
        return self(x).float()


class LowBit(Linear):
    """A quantised matrix, in the layout that its product reads."""

    weight: Tensor
    scale: Tensor
    column_scale: Tensor | None  # applied to the inputs, so no product has to know of it

    def __init__(self, parts: Parts, format_: str, dtype: torch.dtype, head: bool) -> None:
        super().__init__()
        parts = dict(parts)
        self.register_buffer("column_scale", parts.pop("column_scale", None))
        self.dtype, self.is_head, self.inputs = dtype, head, matrix_shape(parts)[1]
        self.result_dtype = torch.float32 if head else dtype
        self.product, self.verdict = choose_product(parts, format_, dtype, head)
        torch.cuda.empty_cache()  # or the weight could be cut from a larger block, and pin it
        weight, scale = self.product.arrange(parts)
        self.register_buffer("weight", weight)
        self.register_buffer("scale", scale)
        self.multiply = self.product.multiply  # until a race finds better

    def forward(self, x: Tensor, partners: Tensor | None = None) -> Tensor:
        return self._product(x, x.dtype, partners)

    def logits(self, x: Tensor) -> Tensor:
        return self._product(x, torch.float32)

    def _product(self, x: Tensor, dtype: torch.dtype, partners: Tensor | None = None) -> Tensor:
        if self.column_scale is not None:
            x = x * self.column_scale
        arguments = x.to(self.dtype), self.weight, self.scale, dtype
        if partners is None or self.product.multiply_pairs is None:
            return self.multiply(*arguments)
        return self.product.multiply_pairs(*arguments, partners)


def make_linear(weight: Tensor, placement: Placement, *, head: bool = False) -> Linear:
    """From an unquantised `weight` [outputs, inputs] on any device."""
    if placement.quantize is None:
        return Dense(weight.to(placement.device, placement.dtype))
    parts = quantize(weight, placement.quantize, head=head, device=placement.device)
    return linear_from_stored(parts, placement.quantize, placement, head=head)


def linear_from_stored(
    parts: Parts, scheme: str, placement: Placement, *, head: bool = False
) -> Linear:
    """From what `quantize` returned, or a slice of it, on any device."""
    parts = {name: part.to(placement.device).contiguous() for name, part in parts.items()}
    return LowBit(parts, format_of(scheme, head), placement.dtype, head)


def linear_bytes(shape: tuple[int, ...], placement: Placement, head: bool = False) -> int:
    """What the `Linear` for a matrix of this shape holds on the device."""
    if placement.quantize is None:
        return math.prod(shape) * placement.dtype.itemsize
    parts = stored_shapes(shape, placement.quantize, head).values()
    return sum(math.prod(size) * dtype.itemsize for size, dtype in parts)


def check_scheme(scheme: str | None, device: torch.device) -> None:
    """Refuse a scheme that the device has no arithmetic for."""
    if scheme == "fp8" and (cause := why_no_fp8(device)):
        raise OptionError("quantize", f"{cause}. It can run int8 and int4.")


def self_check(model: nn.Module) -> list[Verdict]:
    """(name, passed, detail) for each shape of quantised matrix, from its trial while loading."""
    return list(dict.fromkeys(m.verdict for m in model.modules() if isinstance(m, LowBit)))
