"""The ways to multiply by a quantised matrix, and the layout that each keeps in memory."""

import json
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from emu_gen.model.cpu.processor import instruction_set
from emu_gen.model.devices import KINDS
from emu_gen.model.lowbit.formats import (
    FP8,
    Parts,
    dequantize,
    group_size,
    int4_levels,
    matrix_shape,
    row_chunks,
)

# Stored parts -> the resident weight and scale, which take the same number of bytes.
Arrange = Callable[[Parts], tuple[Tensor, Tensor]]
# x [rows, inputs], weight, scale, the result's dtype -> [rows, outputs]
Multiply = Callable[[Tensor, Tensor, Tensor, torch.dtype], Tensor]
# The same, and partners [rows]: for each row another that has no partner itself, or UNPAIRED.
MultiplyPairs = Callable[[Tensor, Tensor, Tensor, torch.dtype, Tensor], Tensor]
UNPAIRED = -1


class Product(NamedTuple):
    name: str
    arrange: Arrange
    multiply: Multiply
    multiply_pairs: MultiplyPairs | None = None  # where it rounds its inputs


def fast_product(format_: str, device: torch.device) -> Product | None:
    match KINDS[device.type].products:
        case "triton":
            return SCALED_MM if format_ == "fp8" else TRITON
        case "metal":
            return {"int8": METAL_INT8, "int4": METAL_INT4}.get(format_)
    if instruction_set() is not None:
        return None if format_ == "fp8" else CPU_INTEGER
    return {"int8": CPU_INT8, "int4": CPU_INT4}.get(format_)


def round_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """x [rows, inputs] -> fp8 values and a float32 scale [rows, 1]: no row affects another."""
    x = x.float()
    scale = (x.abs().amax(1, keepdim=True) * (1 / 448)).clamp(min=1e-30)
    return (x / scale).clamp(-448, 448).to(FP8), scale


def plain_product(x: Tensor, parts: Parts) -> Tensor:
    """What every fast path must compute, in float32, from a few dequantised rows at a time."""
    shape = matrix_shape(parts)
    if parts["weight"].dtype == FP8:
        values, scale = round_to_fp8(x)
        x = values.float() * scale
    x = x.float()
    return torch.cat([x @ dequantize(parts, rows).T for rows in row_chunks(shape, x.device)], 1)


def by_difference(multiply: Callable[[Tensor], Tensor], x: Tensor, partners: Tensor) -> Tensor:
    """Computes W c as W u + W (c - u), for each row c that has a partner u.

    Guidance multiplies an error that differs between the branches, and hardly one that they share.
    This way they share the rounding of u, and that of the difference is as small as the difference.
    """
    is_alone = (partners == UNPAIRED)[:, None]
    product = multiply(x - torch.where(is_alone, 0, x[partners]))
    return product + torch.where(is_alone, 0, product[partners])


def _rounding_inputs(name: str, arrange: Arrange, multiply: Multiply) -> Product:
    def multiply_pairs(
        x: Tensor, weight: Tensor, scale: Tensor, dtype: torch.dtype, partners: Tensor
    ) -> Tensor:
        return by_difference(lambda rows: multiply(rows, weight, scale, dtype), x, partners)

    return Product(name, arrange, multiply, multiply_pairs)


def _as_stored(parts: Parts) -> tuple[Tensor, Tensor]:
    if "zero" in parts:
        return parts["weight"], torch.stack([parts["scale"], parts["zero"]])
    return parts["weight"], parts["scale"]


@torch.library.custom_op("emu_gen::dequantising_matmul", mutates_args=())
def _dequantising(x: Tensor, weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    scales = {"scale": scale[0], "zero": scale[1]} if scale.ndim == 3 else {"scale": scale}
    return plain_product(x, {"weight": weight, **scales}).to(dtype)


@_dequantising.register_fake
def _(x: Tensor, weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype)


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)


# An op of its own, since compiled code would launch a kernel to write the scale at every call.
@torch.library.custom_op("emu_gen::fp8_matmul", mutates_args=())
def _fp8_matmul(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    one = _one(x.device)
    return torch._scaled_mm(x.contiguous(), weight.T, one, one, out_dtype=dtype)


@_fp8_matmul.register_fake
def _(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype)


def _scaled_mm(x: Tensor, weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    # With one scale a tensor this is cuBLASLt on every card. Scales by row go to other kernels,
    # which are slower, and broken on some cards. So the scales are applied afterwards, where the
    # compiler folds them into whatever reads the result.
    values, row_scale = round_to_fp8(x)
    wide = torch.float32 if dtype == torch.float32 else torch.bfloat16  # float16 would overflow
    product = _fp8_matmul(values, weight, wide)
    return (product * row_scale * scale.T).to(dtype)


def _arrange_triton(parts: Parts) -> tuple[Tensor, Tensor]:
    stored, (outputs, inputs) = parts["weight"], matrix_shape(parts)
    step, is_int4 = group_size(inputs), "zero" in parts
    # Both results are allocated before any temporary, whose freed block they would pin.
    scale = _pairs(parts).view(torch.int32)[..., 0] if is_int4 else parts["scale"].flatten()
    steps, words = inputs // step, step // (4 if is_int4 else 2)
    packed = stored.new_empty((outputs // 8, steps, 8, words, 2))
    for eights in row_chunks((outputs // 8, 8 * inputs), stored.device):
        rows = slice(8 * eights.start, 8 * eights.stop)
        # A step becomes [words, 2 bytes], each byte holding one plane or two.
        if is_int4:
            planes = int4_levels(stored[rows]).unflatten(1, (steps, 2, 2, -1))
            halves = planes[:, :, :, 0] | planes[:, :, :, 1] << 4
        else:
            halves = stored[rows].unflatten(1, (steps, 2, -1))
        packed[eights] = halves.unflatten(0, (-1, 8)).permute(0, 2, 1, 4, 3)
    return packed.view(torch.int16)[..., 0], scale


def triton_parts(weight: Tensor, scale: Tensor) -> Parts:
    """The stored parts of a matrix that has been arranged for the Triton kernel."""
    # [outputs, steps, 2 bytes, words]
    halves = weight[..., None].view(torch.uint8).permute(0, 2, 1, 4, 3).flatten(0, 1)
    if scale.ndim == 1:
        return {"weight": halves.flatten(1).view(torch.int8), "scale": scale[:, None]}
    levels = torch.stack([halves & 15, halves >> 4], dim=3).flatten(1)
    size, zero = scale[..., None].view(torch.bfloat16).permute(2, 1, 0)
    return {"weight": levels[:, ::2] | levels[:, 1::2] << 4, "scale": size, "zero": zero}


def _pairs(parts: Parts) -> Tensor:
    """[groups, outputs, 2]: each scale beside its zero."""
    return torch.stack([parts["scale"].T, parts["zero"].T], dim=-1).contiguous()


# An op of its own, so that choosing a kernel by the number of rows is hidden from the compiler.
@torch.library.custom_op("emu_gen::lowbit_matmul", mutates_args=())
def _triton(
    x: Tensor, weight: Tensor, scale: Tensor, dtype: torch.dtype, winners: str = "{}"
) -> Tensor:
    from emu_gen.model.kernels import candidates

    with torch.cuda.device_of(x):
        return candidates.multiply(x, weight, scale, dtype, winners)


@_triton.register_fake
def _(x: Tensor, weight: Tensor, scale: Tensor, dtype: torch.dtype, winners: str = "{}") -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0] * weight.shape[2]), dtype=dtype)


def triton_with(winners: Mapping[int, str]) -> Multiply:
    """The Triton product, with the candidate that won for each of some numbers of rows."""
    return partial(_triton, winners=json.dumps(winners))  # an op takes text, and no mapping


def _arrange_integer(parts: Parts) -> tuple[Tensor, Tensor]:
    from emu_gen.model.cpu.integer_matmul import arrange

    return arrange(parts)


def _integer_eager(
    x: Tensor, weight: Tensor, scale: Tensor, dtype: torch.dtype, partners: Tensor | None
) -> Tensor:
    from emu_gen.model.cpu.integer_matmul import matmul

    return matmul(x, weight, scale, partners).to(dtype)


_integer_op = torch.library.custom_op("emu_gen::integer_matmul", _integer_eager, mutates_args=())


@_integer_op.register_fake
def _(
    x: Tensor, weight: Tensor, scale: Tensor, dtype: torch.dtype, partners: Tensor | None
) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0] * weight.shape[2]), dtype=dtype)


def _integer(
    x: Tensor, weight: Tensor, scale: Tensor, dtype: torch.dtype, partners: Tensor | None = None
) -> Tensor:
    # Only the compiler needs the op, whose dispatch takes as long as a small product.
    run = _integer_op if torch.compiler.is_compiling() else _integer_eager
    return run(x, weight, scale, dtype, partners)


def _arrange_cpu_int8(parts: Parts) -> tuple[Tensor, Tensor]:
    # The kernel's vector loads crash on the unaligned addresses that a mapped file can have.
    return parts["weight"].clone(), parts["scale"].flatten().clone()


def _cpu_int8(x: Tensor, weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    # Both CPU kernels are vectorised for bfloat16 activations only. They sum in float32.
    return torch._weight_int8pack_mm(x.bfloat16().contiguous(), weight, scale).to(dtype)


def _arrange_cpu_int4(parts: Parts) -> tuple[Tensor, Tensor]:
    weight = torch._convert_weight_to_int4pack_for_cpu(int4_levels(parts["weight"]).int(), 1)
    return weight, _pairs(parts)


def _cpu_int4(x: Tensor, weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    group = 2 * weight.shape[1] // scale.shape[0]
    x = x.bfloat16().contiguous()
    return torch._weight_int4pack_mm_for_cpu(x, weight, group, scale).to(dtype)


def _metal_int8(x: Tensor, weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    # Both Metal kernels give the dtype of `x`, and read the scales' memory as that dtype unchecked.
    return torch._weight_int8pack_mm(x.to(dtype).contiguous(), weight, scale.to(dtype).flatten())


def _arrange_metal_int4(parts: Parts) -> tuple[Tensor, Tensor]:
    # Torch takes the even input in a byte's high half. Two inner tiles suit any multiple of 32.
    swapped = parts["weight"] << 4 | parts["weight"] >> 4
    return torch._convert_weight_to_int4pack(swapped, 2), _pairs(parts)


def _metal_int4(x: Tensor, weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    group = x.shape[1] // len(scale)
    return torch._weight_int4pack_mm(x.to(dtype).contiguous(), weight, group, scale.to(dtype))


DEQUANTISING = _rounding_inputs("dequantising on every pass", _as_stored, _dequantising)
SCALED_MM = _rounding_inputs("torch._scaled_mm", _as_stored, _scaled_mm)
TRITON = Product("the Triton kernel", _arrange_triton, _triton)
CPU_INTEGER = Product("the integer kernel", _arrange_integer, _integer, _integer)
# For the processors that the integer kernel is not written for.
CPU_INT8 = _rounding_inputs("PyTorch's int8 kernel", _arrange_cpu_int8, _cpu_int8)
CPU_INT4 = _rounding_inputs("PyTorch's int4 kernel", _arrange_cpu_int4, _cpu_int4)
METAL_INT8 = Product("PyTorch's int8 kernel for Metal", _as_stored, _metal_int8)
METAL_INT4 = Product("PyTorch's int4 kernel for Metal", _arrange_metal_int4, _metal_int4)
