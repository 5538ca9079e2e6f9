"""Raster order, several codes a pass: feed guesses after the last final code, and verify them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from emu_gen.engine.cost import PassCost
from emu_gen.engine.methods.base import Method
from emu_gen.engine.methods.window import WINDOWS, AutoWindow, Guesses
from emu_gen.engine.sampling import noise_key
from emu_gen.engine.work import Draw, Feed, Work
from emu_gen.stream.parser import ImageSegment


@dataclass
class Raster(Method):
    FEEDS_STREAM = True

    def __post_init__(self) -> None:
        self._auto = AutoWindow(self.cost, self.spec.rules.smallest_grid.codes)
        self._reference = self.spec.reference
        self._last_pass = (1, 1, 0)  # its window, the jobs that shared it, and the context

    def begin_image(self) -> None:
        grid, reference = self.answer.grammar.grid, self._reference
        codes = reference.codes if reference and reference.grid == grid else ()
        self._guesses = Guesses(grid, codes, self.spec.fills, self.spec.rules.fixed_codes)

    def next_work(self, jobs: int) -> Work:
        spec, position = self.spec, len(self.answer.tokens)
        context = len(self.branches[0].tokens)
        window = spec.window or self._auto.choose(jobs, context)
        self._last_pass = (window, jobs, context)
        # The window counts every token fed, row ends too, so that a pass fills its bucket exactly.
        pending = max(len(branch.tokens) - branch.cached for branch in self.branches)
        tokens, offsets = self._guess(window - pending)
        reads = [(offset - len(tokens) - 1,) for offset in offsets]
        positions = [position + offset for offset in offsets]
        keys = [noise_key(spec.seed, one) for one in positions]
        draw = Draw(reads, keys, self.answer.allowed(), spec.codes, spec.guidance, positions)
        return Work([branch.feed(tokens) for branch in self.branches], draw)

    def _guess(self, limit: int) -> tuple[list[int], list[int]]:
        """Guessed tokens, and for each code to sample, how many of them come before it."""
        guesses = self._guesses
        tokens: list[int] = []
        offsets = [0]
        for place in range(guesses.settled, guesses.grid.codes - 1):
            ends_row = (place + 1) % guesses.grid.columns == 0
            if len(tokens) + 1 + ends_row > limit:
                break
            tokens.append(self.vocabulary.first_code + guesses.guess(place))
            if ends_row:
                tokens.append(self.vocabulary.row_end)
            if not guesses.is_fixed(place + 1):
                offsets.append(len(tokens))
        return tokens[: offsets[-1]], offsets

    def accept(self, work: Work, codes: Sequence[int]) -> None:
        assert work.draw is not None
        guesses = self._guesses
        final = guesses.settle(codes)
        self._auto.record(len(final), *self._last_pass)
        # The cache is right up to the token that the last final code was sampled after.
        wrong = -1 - work.draw.reads[len(final) - 1][0]
        for branch, feed in zip(self.branches, work.feeds, strict=True):
            branch.cached += len(feed.tokens) - wrong
        for code in final:
            self.answer.push(self.vocabulary.first_code + code)
        if guesses.settled == guesses.grid.codes:  # a story's next picture tends to resemble it
            self._reference = ImageSegment(guesses.grid, tuple(guesses.codes))

    @staticmethod
    def warm_up_passes(cost: PassCost) -> Iterator[tuple[Feed, tuple[int, ...]]]:
        widest = AutoWindow(cost, codes=4096).choose(jobs=1)
        for window in (window for window in WINDOWS if window <= widest):
            yield Feed([0] * window, 0, 0), (-1,)
