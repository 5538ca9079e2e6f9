"""Better int4 levels from a matrix's real inputs: GPTQ (Frantar et al., 2022).

The columns are rounded one at a time, and those still to come make up for the error so far. The
scales and zeros stay as they are, so the result is stored and multiplied like any other int4.
"""

import torch
from torch import Tensor

from emu_gen.model.lowbit.formats import Parts, group_size

DAMPING = 0.1  # of the inputs' mean square. It keeps the levels from fitting the sample's chance
_BLOCK = 128  # columns that get the earlier columns' errors in one product


def calibrated(weight: Tensor, parts: Parts, second_moment: Tensor) -> dict[str, Tensor]:
    """The int4 `parts` of `weight` [outputs, inputs], with new levels.

    `second_moment` [inputs, inputs] is the sum of x.T @ x over the inputs x [rows, inputs], in
    float32 and on the device of `parts`.
    """
    order, feedback = _factor(second_moment)
    device, groups = feedback.device, order // group_size(len(order))
    # From here on, a column of the matrix is a row of each tensor, and they lie in `order`.
    exact, sizes = weight.to(device).T, parts["column_scale"].T.float()[order]
    scales, zeros = parts["scale"].T.float(), parts["zero"].T.float()
    errors = torch.empty(exact.shape, device=device)
    levels = torch.empty(exact.shape, dtype=torch.uint8, device=device)
    for end in range(len(order), 0, -_BLOCK):
        block = slice(max(0, end - _BLOCK), end)
        step = scales[groups[block]] * sizes[block]
        lowest = zeros[groups[block]] * sizes[block] - 8 * step
        errors[block] = exact[order[block]] - lowest  # as if every level were 0
        wanted = torch.addmm(errors[block], feedback[end:, block].T, errors[end:])
        _round_block(wanted, errors[block], step, feedback[block, block])
        levels[order[block]] = wanted.to(torch.uint8)
    return {**parts, "weight": (levels[::2] | levels[1::2] << 4).T.contiguous()}


def _factor(second_moment: Tensor) -> tuple[Tensor, Tensor]:
    """The columns from the weakest input to the strongest, and what each one's error adds to those
    before it [inputs, inputs].

    With the second moment as L @ L.T, the output's squared error is that of errors @ L. Its term
    for a column depends only on the later columns, so rounding from the last to the first can make
    each term as small as the grid allows. This is GPTQ's result, without its matrix inverse.
    """
    squares = second_moment.diagonal()
    order = squares.argsort(stable=True)
    damped = second_moment[order][:, order].div_(squares.mean().clamp(min=1e-30))
    damped.diagonal().add_(DAMPING)
    factor = torch.linalg.cholesky(damped)
    return order, factor.div_(factor.diagonal().clone())


def _round_block(wanted: Tensor, errors: Tensor, step: Tensor, feedback: Tensor) -> None:
    """In place: `wanted` becomes levels, and `errors` what is left. Both are [block, outputs]."""
    for column in reversed(range(len(wanted))):
        level = wanted[column].div_(step[column]).round_().clamp_(0, 15)
        error = errors[column].addcmul_(level, step[column], value=-1)
        wanted[:column].addr_(feedback[column, :column], error)
