"""The schedule of wavefront decoding, where each row starts `lag` codes after the one above."""

from emu_gen.sizes import Grid


def feeding_passes(grid: Grid, lag: int) -> list[int]:
    """The pass that feeds each token of a picture, from its header's end to its last code.

    This defines what a token sees: exactly those that come no later in the stream and are fed in
    no later pass. All before the picture counts as pass 0. A code is sampled from the token before
    it, in the pass that feeds that token, so the last entry is also the number of passes.
    """
    # A row of the result is the end of the header or of the row above, and then the row's codes.
    lag = min(lag, grid.columns)
    return [row * lag + n for row in range(grid.rows) for n in range(grid.columns + 1)]
