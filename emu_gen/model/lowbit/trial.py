"""Each fast product proves itself on the first matrix of every shape, while the model loads."""

import logging
from collections.abc import Sequence
from functools import partial

import torch

from emu_gen.model.devices import KINDS
from emu_gen.model.lowbit.formats import Parts, matrix_shape
from emu_gen.model.lowbit.products import (
    DEQUANTISING,
    UNPAIRED,
    Product,
    by_difference,
    fast_product,
    plain_product,
)
from vq_decoder.trial import Verdict, attempt

log = logging.getLogger("emu_gen")

TOLERANCE = 0.02  # of a row's largest output; bfloat16 alone accounts for about 0.005
# On a GPU these take each of the kernels, which is thereby compiled before any graph capture.
GPU_ROWS = (2, 16, 32, 64, 130)
CPU_ROWS = (9, 13)  # Between them they take each height of tile.
_NARROWEST_TILE = 16  # outputs

_verdicts: dict[tuple[object, ...], Verdict] = {}
_announced: set[str] = set()


def choose_product(
    parts: Parts, format_: str, dtype: torch.dtype, head: bool
) -> tuple[Product, Verdict]:
    """The device's fast matmul if it gives the right results, or else the dequantising one."""
    device, shape = parts["weight"].device, matrix_shape(parts)
    name = f"{format_} {'head' if head else 'matrix'} {shape[0]}×{shape[1]}"
    product = fast_product(format_, device)
    if product is None:
        _announce(f"A CPU has no {format_} arithmetic", "For speed, use int8 or int4.")
        return DEQUANTISING, Verdict(name, True, f"no fast path on a CPU; {DEQUANTISING.name}")
    key = (product, name, device, dtype)
    if key not in _verdicts:
        wanted = torch.float32 if head else dtype
        found = attempt(name, partial(try_product, product, parts, dtype, wanted))
        _verdicts[key] = found._replace(detail=f"{product.name}: {found.detail}")
    verdict = _verdicts[key]
    if not verdict.passed:
        cause = f"The {format_} product failed its trial ({verdict.detail})"
        _announce(cause, "Please report `emu-gen check --self-test`.")
    return product if verdict.passed else DEQUANTISING, verdict


def try_product(
    product: Product,
    parts: Parts,
    dtype: torch.dtype,
    wanted: torch.dtype,
    counts: Sequence[int] = (),
) -> tuple[bool, str]:
    """Whether it matches the plain product, for inputs in `dtype` and results in `wanted`."""
    device, (outputs, inputs) = parts["weight"].device, matrix_shape(parts)
    counts = counts or (GPU_ROWS if KINDS[device.type].wide else CPU_ROWS)
    x = torch.randn(max(counts), inputs, generator=torch.Generator().manual_seed(0))
    x = x.to(device, dtype)
    # The outputs compared meet every tile, every place in a tile (the stride is odd), and the end.
    stride = min(outputs // 1024 | 1, _NARROWEST_TILE - 1)
    sample = slice((outputs - 1) % stride, None, stride)
    plain = partial(plain_product, parts={name: part[sample] for name, part in parts.items()})
    expected = plain(x)
    largest = expected.abs().amax(1).clamp(min=1e-30)
    weight, scale = product.arrange(parts)

    def errors(rows: torch.Tensor) -> torch.Tensor:
        """Rows are taken from the end of `x`, so that an earlier result left in memory is wrong."""
        result = product.multiply(rows, weight, scale, wanted)[:, sample]
        return (result - expected[-len(rows) :]).abs().amax(1) / largest[-len(rows) :]

    found = []
    for count in counts:
        rows = x[-count:].clone()
        found.append(errors(rows))
        rows[-1] = torch.nan  # Padding may be NaN, which must not reach the other rows.
        found.append(errors(rows)[:-1])
    if product.multiply_pairs is not None:
        # Each row of the first third is paired with one of the last third, in reverse order.
        partners = torch.full((len(x),), UNPAIRED, device=device)
        partners[: len(x) // 3] = len(x) - 1 - torch.arange(len(x) // 3)
        paired = by_difference(plain, x, partners)
        result = product.multiply_pairs(x, weight, scale, wanted, partners)[:, sample]
        found.append((result - paired).abs().amax(1) / (largest + largest[partners]))
    error = float(torch.cat(found).max())
    return error <= TOLERANCE, f"differs from the plain product by {error:.2%}"


def _announce(cause: str, remedy: str) -> None:
    if cause not in _announced:
        _announced.add(cause)
        log.warning("%s, so the weights are dequantised on every pass, slowly. %s", cause, remedy)
