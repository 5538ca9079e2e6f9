"""FlashAR's order: one pass samples all the codes whose row and column have the same sum.

A code's scores come from the hidden states of its left and its upper neighbour, which both lie on
the diagonal before its own. So each pass feeds one diagonal as a block, and samples the next.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from emu_gen.engine.cost import PassCost
from emu_gen.engine.methods.base import WARM_UP_LENGTHS, Draft, Method
from emu_gen.engine.read_out import Neighbours
from emu_gen.engine.sampling import noise_key
from emu_gen.engine.work import Draw, Feed, Work
from emu_gen.sizes import Grid
from emu_gen.stream.grammar import Allowed, Phase


def rows_of(grid: Grid, diagonal: int) -> range:
    """The rows that a diagonal crosses. It is fed in this order."""
    return range(max(0, diagonal - grid.columns + 1), min(diagonal + 1, grid.rows))


@dataclass
class Diagonal(Method):
    FEEDS_STREAM = False

    def begin_image(self) -> None:
        self._grid = self.answer.grammar.grid
        self._codes = list(self.spec.rules.fixed_codes or [None] * self._grid.codes)
        self._finished = 0  # diagonals
        # Codes have the same positions in both branches, so the shorter prompt leaves a gap.
        self._first_position = max(len(branch.tokens) for branch in self.branches)
        self._first_in_answer = self.answer.tokens.index(self.vocabulary.header_end) + 1
        self._add_finished_diagonals()

    def draft(self) -> Draft:
        return Draft(self._codes, self._finished)

    def _places(self) -> list[int]:
        """The places on the first unfinished diagonal, as indices in raster order."""
        columns, diagonal = self._grid.columns, self._finished
        return [row * columns + diagonal - row for row in rows_of(self._grid, diagonal)]

    def _open_places(self) -> list[int]:
        return [place for place in self._places() if self._codes[place] is None]

    def _add_finished_diagonals(self) -> None:
        while (places := self._places()) and not self._open_places():
            tokens = [self.vocabulary.first_code + (self._codes[place] or 0) for place in places]
            for branch in self.branches:
                branch.add_block(tokens, [self._first_position + place for place in places])
            self._finished += 1

    def next_work(self, jobs: int) -> Work:
        spec, columns, places = self.spec, self._grid.columns, self._open_places()
        # A code's noise is keyed by its position in the finished stream, row ends included.
        positions = [self._first_in_answer + place + place // columns for place in places]
        draw = Draw(
            [self._reads(*divmod(place, columns)) for place in places],
            [noise_key(spec.seed, position) for position in positions],
            Allowed(range(self.vocabulary.first_code, self.vocabulary.size)),
            spec.codes,
            spec.guidance,
            positions,
        )
        return Work([branch.feed() for branch in self.branches], draw)

    def _reads(self, row: int, column: int) -> tuple[int, int, int]:
        """The left and the upper neighbour, counted from the end of the feed, and `Neighbours`."""
        left = row - rows_of(self._grid, self._finished - 1).stop
        if row and column:
            return left, left - 1, Neighbours.BOTH
        if column:
            return left, left, Neighbours.LEFT
        return -1, -1, Neighbours.ABOVE if row else Neighbours.NONE

    def accept(self, work: Work, codes: Sequence[int]) -> None:
        for branch, feed in zip(self.branches, work.feeds, strict=True):
            branch.cached += len(feed.tokens)
        for place, code in zip(self._open_places(), codes, strict=True):
            self._codes[place] = code
        self._add_finished_diagonals()
        # The answer is an ordinary stream, so it takes a code once all before it are known.
        grammar = self.answer.grammar
        while grammar.phase is Phase.IMAGE and (known := self._codes[grammar.place]) is not None:
            self.answer.push(self.vocabulary.first_code + known)

    @staticmethod
    def warm_up_passes(cost: PassCost) -> Iterator[tuple[Feed, tuple[int, ...]]]:
        for length in WARM_UP_LENGTHS:
            yield Feed([0] * length, 0, 0, range(length), [length]), (-1, -1, Neighbours.BOTH)
