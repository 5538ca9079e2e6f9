"""Timing one runner: its passes at chosen shapes, and whole small pictures."""

import itertools
import time
from dataclasses import replace
from typing import Any

from emu_gen.bench.measure import seconds
from emu_gen.bench.model import CODES, GUIDANCE, BenchModel
from emu_gen.engine.engine import prefill_chunk
from emu_gen.engine.graphs import USES_BEFORE_CAPTURE
from emu_gen.engine.methods.window import WINDOWS
from emu_gen.engine.read_out import Neighbours
from emu_gen.engine.runner import Runner
from emu_gen.engine.sampling import noise_key
from emu_gen.engine.work import Draw, Feed, Work
from emu_gen.sizes import Grid
from emu_gen.stream.grammar import Allowed


def slots_for(sequences: int, cached: int) -> int:
    """The cache that `PassTimer` uses for a pass of so many sequences."""
    return 1 + sequences * (cached + WINDOWS[-1])


class PassTimer:
    """Passes are timed as the engine runs them: with sampling, and the wait for the device."""

    def __init__(self, model: BenchModel, runner: Runner, context: int) -> None:
        self.model, self.runner, self.context = model, runner, context
        self._device, self._kind = model.placement.device, model.placement.kind
        self._filled = 1  # the slots up to here hold keys and values
        self._codes = range(model.config.first_code, model.config.vocab_size)

    def _tokens(self, count: int) -> list[int]:
        return list(itertools.islice(itertools.cycle(self._codes[::7]), count))

    def prefill(self) -> float:
        """Comes before any pass. Feeds the engine's chunks, and returns the tokens a second."""
        self.runner.reserve(slots_for(2, self.context))
        tokens, chunk = self._tokens(self.context), prefill_chunk(self.model.placement)

        def fill() -> None:
            for done in range(0, len(tokens), chunk):
                self.runner.run([Work([Feed(tokens[done : done + chunk], 1, done)])])

        if self._kind.cuda_api:
            fill()  # the libraries choose their kernels on first use
        self._filled = 1 + self.context
        return self.context / seconds(fill, self._device, 1)

    def feeds(self, sequences: int, rows: int, cached: int) -> list[Feed]:
        """`rows` more tokens for each sequence. Copies of the prefill stand for their contexts."""
        self.runner.reserve(needed := slots_for(sequences, cached))
        while (length := min(self.context, needed - self._filled)) > 0:
            self.runner.copy(1, self._filled, length)
            self._filled += length
        blocks, tokens = [rows] * self.model.is_diagonal, self._tokens(rows)
        return [Feed(tokens, slots_for(n, cached), cached, blocks=blocks) for n in range(sequences)]

    def one_pass(self, width: int, batch: int = 1, cached: int | None = None) -> float:
        """Seconds for a window, or a diagonal, of so many codes."""
        feeds = self.feeds(2 * batch, width, cached or self.context)
        reads = [
            (n, n, Neighbours.BOTH) if self.model.is_diagonal else (n,) for n in range(-width, 0)
        ]
        keys = [noise_key(0, position) for position in range(width)]
        draw = Draw(reads, keys, Allowed(self._codes), CODES, GUIDANCE)
        works = [
            Work([conditional._replace(paired=range(width)), unconditional], draw)
            for conditional, unconditional in zip(feeds[::2], feeds[1::2], strict=True)
        ]
        for _ in range(1 + USES_BEFORE_CAPTURE * self._kind.graphs):
            self.runner.run(works)
        return seconds(lambda: self.runner.run(works), self._device, 20 if self._kind.wide else 5)


def picture_seconds(
    model: BenchModel, runner: Runner, grid: Grid, batch: int = 1, **changes: Any
) -> tuple[float, float]:
    """Of sampling alone, and with prefill, for `batch` pictures together."""
    warm_up = grid if model.placement.kind.graphs else Grid(1, 2)
    for turn, size in enumerate((warm_up, grid)):
        engine = model.engine(runner, batch)
        specs = [model.picture(size, seed + turn * batch) for seed in range(batch)]
        runner.reserve(1 + batch * sum(specs[0].lengths.slots(grid.tokens + 2)))
        began = time.perf_counter()
        for spec in specs:
            engine.submit(replace(spec, **changes))
        while engine.busy:
            engine.step()
    return engine.usage.seconds["sample"], time.perf_counter() - began
