"""Wavefront decoding (ZipAR): each row starts `lag` codes after the one above.

A wave is the tokens that one pass feeds, and `feeding_passes` says which they are. They are cached
in that order, with the positions of the finished stream, and attention hides the later positions.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from emu_gen.engine.cost import PassCost
from emu_gen.engine.methods.base import WARM_UP_LENGTHS, Method
from emu_gen.engine.sampling import noise_key
from emu_gen.engine.work import Draw, Feed, Work
from emu_gen.sizes import Grid
from emu_gen.stream.wavefront import feeding_passes

_OPEN = -1  # in place of a code that is still to be sampled


def waves(grid: Grid, lag: int) -> list[list[int]]:
    """The indices of the tokens that each sampling pass feeds. 0 is the header's end."""
    passes = feeding_passes(grid, lag)
    found: list[list[int]] = [[] for _ in range(passes[-1] + 1)]
    for index, number in enumerate(passes):
        found[number].append(index)
    return found[:-1]


def widest_wave(grid: Grid, lag: int) -> int:
    return min(grid.rows, grid.columns // min(lag, grid.columns) + 1)


@dataclass
class Wavefront(Method):
    FEEDS_STREAM = False

    def begin_image(self) -> None:
        assert self.spec.lag is not None
        v, grid, written = self.vocabulary, self.answer.grammar.grid, self.answer.tokens
        codes = self.spec.rules.fixed_codes or [None] * grid.codes
        self._stream = [v.header_end]  # the picture's tokens, up to its last code
        for place, code in enumerate(codes):
            self._stream += [v.row_end] if place and place % grid.columns == 0 else []
            self._stream.append(_OPEN if code is None else v.first_code + code)
        # Where the header's end stands: in the answer, and in each branch.
        self._in_answer = len(written) - 1 - written[::-1].index(v.header_end)
        self._in_branches = [len(branch.tokens) - 1 for branch in self.branches]
        self._waves = deque(waves(grid, self.spec.lag))  # The branches have the first of these.
        self._skip_finished_waves()

    def _open(self) -> dict[int, int]:
        """The index of each code to sample, and that of the token before it from the wave's end."""
        wave = self._waves[0]
        return {i + 1: n for n, i in enumerate(wave, -len(wave)) if self._stream[i + 1] == _OPEN}

    def _skip_finished_waves(self) -> None:
        while len(self._waves) > 1 and not self._open():
            self._waves.popleft()
            tokens = [self._stream[index] for index in self._waves[0]]
            for branch, first in zip(self.branches, self._in_branches, strict=True):
                branch.add_wave(tokens, [first + index for index in self._waves[0]])

    def next_work(self, jobs: int) -> Work:
        spec, codes = self.spec, self._open()
        positions = [self._in_answer + index for index in codes]
        keys = [noise_key(spec.seed, position) for position in positions]
        reads = [(row,) for row in codes.values()]
        draw = Draw(reads, keys, self.answer.allowed(), spec.codes, spec.guidance, positions)
        return Work([branch.feed() for branch in self.branches], draw)

    def accept(self, work: Work, codes: Sequence[int]) -> None:
        answer, stream = self.answer, self._stream
        for branch, feed in zip(self.branches, work.feeds, strict=True):
            branch.cached += len(feed.tokens)
        for index, code in zip(self._open(), codes, strict=True):
            stream[index] = self.vocabulary.first_code + code
        # The answer is an ordinary stream, so it takes a code once all before it are known.
        while (index := len(answer.tokens) - self._in_answer) < len(stream):
            if stream[index] == _OPEN:
                self._skip_finished_waves()
                return
            answer.push(stream[index])
        # Whatever follows must see the picture as the model was trained to, so it is fed again.
        for branch, first in zip(self.branches, self._in_branches, strict=True):
            branch.replace_waves(first + 1, [*stream[1:], self.vocabulary.image_end])

    @staticmethod
    def warm_up_passes(cost: PassCost, widest: int = 0) -> Iterator[tuple[Feed, tuple[int, ...]]]:
        for length in (n for n in range(widest, 0, -1) if n == widest or n in WARM_UP_LENGTHS):
            yield Feed([0] * length, 0, 0, range(length)), (-1,)
