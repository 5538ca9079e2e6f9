"""`sampling.best_of_blocks` in Triton. The noise is made in registers, and never reaches memory."""

# mypy: allow-untyped-defs, allow-incomplete-defs
# (Triton reads a kernel's annotations as its own.)

import torch
import triton
import triton.language as tl
from torch import Tensor

from emu_gen.engine.sampling import BLOCK, SPLITMIX


# Nothing is specialised on, so that the kernel compiled in the trial serves text and codes alike.
@triton.jit(
    do_not_specialize=["width", "row_stride", "key_stride"],
    do_not_specialize_on_alignment=["scores", "keys", "peaks"],
)
def _best_of_block(
    scores,  # [rows, width]
    keys,  # [rows]
    peaks,  # [rows]
    best,  # [rows, blocks]
    best_ids,  # [rows, blocks]
    width,
    row_stride,
    key_stride,
    temperature,
    STEP: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    score = tl.load(scores + row * row_stride + ids, ids < width, 0.0)
    score = tl.div_rn(score - tl.load(peaks + row), temperature)

    x = tl.load(keys + row * key_stride).to(tl.uint64, bitcast=True) + ids.to(tl.uint64) * STEP
    x = (x ^ (x >> 30)) * FIRST
    x = (x ^ (x >> 27)) * SECOND
    uniform = ((x >> 41).to(tl.int32).to(tl.float32) + 0.5) * (1 / 8388608)
    noisy = score - tl.log(-tl.log(uniform))

    noisy = tl.where(noisy != noisy, float("inf"), noisy)  # Triton's maximum passes over NaN
    noisy = tl.where(ids < width, noisy, float("-inf"))
    largest = tl.max(noisy, 0)
    place = row * tl.num_programs(1) + block
    tl.store(best + place, largest)
    tl.store(best_ids + place, tl.min(tl.where(noisy == largest, ids, width), 0))


def best_of_blocks(
    scores: Tensor, keys: Tensor, peaks: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    rows, width = scores.shape
    shape = rows, triton.cdiv(width, BLOCK)
    best, ids = scores.new_empty(shape), scores.new_empty(shape, dtype=torch.int64)
    _best_of_block[shape](
        *(scores, keys, peaks, best, ids, width, scores.stride(0), keys.stride(0)),
        *(float(temperature), *SPLITMIX, BLOCK),
        num_warps=8,
    )
    return best, ids
