"""The k largest scores of each row, by bisecting for the threshold that k of them reach."""

import torch
from torch import Tensor

from emu_gen.model.cpu.jit import Kernel
from emu_gen.model.cpu.language import F32, I32, I64, Builder, Pointer, Value, Variable

_CHUNK = 64  # scores at a time, whose comparisons are the bits of one word
_INFINITY = 0x7F800000  # as a rank: see `_float_of`


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(k, sorted=False)` for float32 [rows, ids]. Of equal scores, low ids are kept."""
    if scores.shape[1] % _CHUNK or k > scores.shape[1]:
        return scores.topk(k, sorted=False)
    ids = torch.empty((len(scores), k), dtype=torch.int64)
    _select(scores.contiguous(), ids, *scores.shape, k)
    return scores.gather(1, ids), ids


def _float_of(rank: Value) -> Value:
    """Floats are ranked by the bits of their size, negated for the negative ones."""
    return (rank < 0).where(rank * -1 + 2**31, rank).to(I32).view(F32)


@Kernel
def _select(
    code: Builder, scores: Pointer, ids: Pointer, rows: Value, width: Value, k: Value
) -> None:
    def reaching(chunk: Pointer, rank: Value) -> Value:
        """A bit for each score that is not below the threshold, which includes NaN."""
        return (chunk.load(_CHUNK) < _float_of(rank)).bits() ^ -1

    for row in code.share(rows):
        own = scores + row * width
        # At least k scores reach `low`, and at most k reach `high`, unless they are not finite.
        low, high = Variable(code.constant(-_INFINITY)), Variable(code.constant(_INFINITY))
        for _ in code.repeat(lambda: low.value + 1 < high.value):  # noqa: B023
            middle, count = low.value + (high.value - low.value) // 2, Variable(code.constant(0))
            for at in code.loop(0, width, _CHUNK):
                count.value += code.call("llvm.ctpop.i64", I64, reaching(own + at, middle))
            low.value = (count.value < k).where(low.value, middle)
            high.value = (k < count.value).where(high.value, middle)
        found = Variable(code.constant(0))
        for ties in (False, True):
            for at in code.loop(0, width, _CHUNK):
                left = Variable(reaching(own + at, high.value))
                if ties:
                    left.value ^= reaching(own + at, low.value)
                for _ in code.repeat(lambda: left.value.nonzero() & (found.value < k)):  # noqa: B023
                    below = (left.value - 1) & (left.value ^ -1)  # the bits under the lowest one
                    (ids + (row * k + found.value)).store(
                        at + code.call("llvm.ctpop.i64", I64, below)
                    )
                    left.value &= left.value - 1
                    found.value += 1
