"""How a quantised matrix [outputs, inputs] is stored. The layout is the same for every device.

    int8, fp8   weight[n, k] * scale[n, 0]
    int4        ((level[n, k] - 8) * scale[n, group] + zero[n, group]) * column_scale[0, k]

An int4 `weight` holds two levels a byte, the even input in the low half. Every part is
[outputs or 1, a run of inputs each], so a matrix can be cut either way.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from emu_gen.errors import CheckpointError, OptionError
from emu_gen.model.devices import with_float64
from emu_gen.model.lowbit.int4 import column_scales, fit_groups

Parts = Mapping[str, Tensor]
Shapes = dict[str, tuple[tuple[int, ...], torch.dtype]]

FP8 = torch.float8_e4m3fn
# Groups of 64 would cost the 34B model another 0.9 GiB, which a 24 GB card does not have. The
# smaller sizes are for widths that 128 does not divide.
GROUPS = (128, 64, 32)
# What the low-bit matmuls of PyTorch and our own ask of a matrix.
OUTPUT_MULTIPLE, INPUT_MULTIPLE = 16, 32
_COLUMN_SAMPLE = 2048  # rows that are enough to tell a column's size


def format_of(scheme: str, head: bool) -> str:
    """Guidance multiplies a head's error, so heads get the most exact format of the three."""
    return "int8" if head else scheme


def group_size(inputs: int) -> int:
    return next(size for size in GROUPS if inputs % size == 0)


def stored_shapes(shape: tuple[int, ...], scheme: str, head: bool = False) -> Shapes:
    """The shape and dtype of each part that `quantize` returns."""
    outputs, inputs = shape
    if outputs % OUTPUT_MULTIPLE or inputs % INPUT_MULTIPLE:
        raise OptionError(
            "quantize",
            f"needs matrices in multiples of {OUTPUT_MULTIPLE}×{INPUT_MULTIPLE}, and this model "
            f"has one of {outputs}×{inputs}. Run it unquantised.",
        )
    if format_of(scheme, head) == "int4":
        grouped = ((outputs, inputs // group_size(inputs)), torch.bfloat16)
        return {
            "weight": ((outputs, inputs // 2), torch.uint8),
            "scale": grouped,
            "zero": grouped,
            "column_scale": ((1, inputs), torch.bfloat16),
        }
    dtype = {"int8": torch.int8, "fp8": FP8}[format_of(scheme, head)]
    return {"weight": ((outputs, inputs), dtype), "scale": ((outputs, 1), torch.bfloat16)}


def matrix_shape(parts: Parts) -> tuple[int, int]:
    outputs, columns = parts["weight"].shape
    return outputs, columns * 2 if "zero" in parts else columns


def row_chunks(shape: tuple[int, ...], device: torch.device) -> Iterator[slice]:
    """Rows to work on at once: few enough for a CPU's cache, or enough to keep a GPU busy."""
    elements = 2**18 * torch.get_num_threads() if device.type == "cpu" else 2**24
    step = max(1, elements // shape[1])
    return (slice(start, start + step) for start in range(0, shape[0], step))


def quantize(
    weight: Tensor, scheme: str, *, head: bool = False, device: torch.device | None = None
) -> dict[str, Tensor]:
    """The stored parts, made on `device` (by default the weight's) a few rows at a time.

    Every step is exact or rounded as IEEE 754 prescribes, so all devices give the same bits.
    """
    device = device or weight.device
    parts = {
        name: torch.empty(shape, dtype=dtype, device=device)
        for name, (shape, dtype) in stored_shapes(weight.shape, scheme, head).items()
    }
    if "column_scale" in parts:
        sample = weight[:: max(1, len(weight) // _COLUMN_SAMPLE)]
        exact = with_float64(device)
        chunks = (sample[rows].to(exact).float() for rows in row_chunks(sample.shape, exact))
        parts["column_scale"] = column_scales(chunks).to(device)
    for rows in row_chunks(weight.shape, device):
        chunk = weight[rows].to(device).float()
        if "column_scale" in parts:
            made = _to_int4(chunk / parts["column_scale"].float())
        else:
            made = _to_bytes(chunk, parts["weight"].dtype)
        for name, part in made.items():
            parts[name][rows] = part
    if not parts["scale"].isfinite().all():
        raise CheckpointError("A weight of the model is NaN or infinite. Fetch the model again.")
    return parts


def _to_bytes(weight: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    limit = 448 if dtype == FP8 else 127
    # A product, since CUDA and the CPU round a division by a constant differently.
    scale = (weight.abs().amax(1, keepdim=True) * (1 / limit)).clamp(min=1e-30).bfloat16()
    scaled = (weight / scale.float()).clamp_(-limit, limit)
    return {"weight": (scaled if dtype == FP8 else scaled.round_()).to(dtype), "scale": scale}


def _to_int4(weight: Tensor) -> dict[str, Tensor]:
    levels, scale, zero = fit_groups(weight.unflatten(1, (-1, group_size(weight.shape[1]))))
    levels = levels.flatten(1)
    return {"weight": levels[:, ::2] | levels[:, 1::2] << 4, "scale": scale, "zero": zero}


def int4_levels(weight: Tensor) -> Tensor:
    """Stored bytes [outputs, inputs / 2] -> levels from 0 to 15 [outputs, inputs]."""
    return torch.stack([weight & 15, weight >> 4], dim=-1).flatten(1)


def dequantize(parts: Parts, rows: slice = slice(None)) -> Tensor:
    """Those rows of the matrix that the parts stand for, in float32."""
    weight, scale = parts["weight"][rows], parts["scale"][rows].float()
    if "zero" not in parts:
        return weight.float() * scale
    levels = int4_levels(weight).unflatten(1, (scale.shape[1], -1)).float()
    values = ((levels - 8) * scale[..., None] + parts["zero"][rows, :, None].float()).flatten(1)
    return values * parts["column_scale"] if "column_scale" in parts else values


def relative_error(weight: Tensor, parts: Parts) -> float:
    """The norm of what quantising changed, over the norm of `weight`."""
    device = parts["weight"].device
    squares = torch.zeros(2, dtype=torch.float64, device=device)
    for rows in row_chunks(weight.shape, device):
        exact = weight[rows].to(device).float()
        squares += torch.stack([(dequantize(parts, rows) - exact).norm(), exact.norm()]) ** 2
    error, size = squares.tolist()
    return (error / size) ** 0.5 if size else 0.0
