"""Each fast product proves itself on the first matrix of every shape, while the model loads."""

import logging

import torch

from emu_gen.model.devices import KINDS
from emu_gen.model.lowbit.formats import Parts, matrix_shape
from emu_gen.model.lowbit.products import DEQUANTISING, Product, fast_product, plain_product
from vq_decoder.compiling import first_line
from vq_decoder.trial import Verdict

log = logging.getLogger("emu_gen")

TOLERANCE = 0.02  # of a row's largest output; bfloat16 alone accounts for about 0.005
# On a GPU each of these takes another kernel, which is thereby compiled before any graph capture.
TRITON_ROWS = (2, 16, 32, 64, 130)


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
        try:
            error = _largest_error(product, parts, dtype, torch.float32 if head else dtype)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as failure:  # Triton's errors have no common base
            _verdicts[key] = Verdict(name, False, f"{product.name} failed: {first_line(failure)}")
        else:
            detail = f"{product.name} is {error:.2%} from the plain product"
            _verdicts[key] = Verdict(name, error <= TOLERANCE, detail)
    verdict = _verdicts[key]
    if not verdict.passed:
        _announce(f"For {format_}, {verdict.detail}", "Please report `emu-gen check --self-test`.")
    return product if verdict.passed else DEQUANTISING, verdict


def _largest_error(
    product: Product, parts: Parts, dtype: torch.dtype, wanted: torch.dtype
) -> float:
    device, (outputs, inputs) = parts["weight"].device, matrix_shape(parts)
    counts = TRITON_ROWS if KINDS[device.type].triton else (5,)
    x = torch.randn(max(counts), inputs, generator=torch.Generator().manual_seed(0))
    x = x.to(device, dtype)
    sample = slice(None, None, outputs // 1024 | 1)  # an odd stride meets every place in a tile
    expected = plain_product(x, {name: part[sample] for name, part in parts.items()})
    largest = expected.abs().amax(1).clamp(min=1e-30)
    weight, scale = product.arrange(parts)
    errors = []
    for count in counts:
        rows = x[:count].clone()
        rows[-1] = torch.nan  # as padding may be; it must not reach the other rows
        result = product.multiply(rows, weight, scale, wanted)[:-1, sample]
        errors.append((result - expected[: count - 1]).abs().amax(1) / largest[: count - 1])
    return float(torch.cat(errors).max())


def _announce(cause: str, remedy: str) -> None:
    if cause not in _announced:
        _announced.add(cause)
        log.warning("%s, so the weights are dequantised on every pass, slowly. %s", cause, remedy)
