"""Timing one runner: its passes at chosen shapes, and whole small pictures."""

import itertools
import time
from dataclasses import replace
from typing import Any

from emu_gen.bench.measure import seconds
from emu_gen.bench.subject import CODES, GUIDANCE, Subject
from emu_gen.engine.engine import prefill_chunk
from emu_gen.engine.graphs import USES_BEFORE_CAPTURE
from emu_gen.engine.methods.window import WINDOWS
from emu_gen.engine.runner import Runner
from emu_gen.engine.sampling import noise_key
from emu_gen.engine.work import Draw, Feed, Work
from emu_gen.sizes import Grid
from emu_gen.stream.grammar import Allowed


class Timer:
    """Passes are timed as the engine runs them: with sampling, and the wait for the device."""

    def __init__(self, subject: Subject, runner: Runner, context: int) -> None:
        self.subject, self.runner, self.context = subject, runner, context
        self.stride = context + WINDOWS[-1]  # slots a sequence
        self.repeats = 20 if subject.placement.on_gpu else 5
        self.slots = 0
        self._filled = 0  # sequences that hold a context
        self._codes = range(subject.config.first_code, subject.config.vocab_size)

    def reserve(self, slots: int) -> None:
        self.slots = max(self.slots, slots)
        self.runner.reserve(slots)

    def _tokens(self, count: int) -> list[int]:
        return list(itertools.islice(itertools.cycle(self._codes[::7]), count))

    def prefill(self) -> float:
        """Fills the first sequence, in the engine's chunks. Returns the tokens a second."""
        self.reserve(1 + 2 * self.stride)
        tokens, chunk = self._tokens(self.context), prefill_chunk(self.subject.placement)

        def fill() -> None:
            for done in range(0, len(tokens), chunk):
                self.runner.run([Work([Feed(tokens[done : done + chunk], 1, done)])])

        if self.subject.placement.on_gpu:
            fill()  # the libraries choose their kernels on first use
        self._filled = 1
        return self.context / seconds(fill, self.subject.placement.device, 1)

    def one_pass(self, window: int, batch: int = 1, cached: int | None = None) -> float:
        """Seconds. It overwrites the slots after `cached`, with keys that are as good."""
        self.reserve(1 + 2 * batch * self.stride)
        for sequence in range(self._filled, 2 * batch):
            self.runner.copy(1, 1 + sequence * self.stride, self.context)
        self._filled = max(self._filled, 2 * batch)
        keys = [noise_key(0, position) for position in range(window)]
        draw = Draw([(n,) for n in range(-window, 0)], keys, Allowed(self._codes), CODES, GUIDANCE)
        feeds = [
            Feed(self._tokens(window), 1 + sequence * self.stride, cached or self.context)
            for sequence in range(2 * batch)
        ]
        works = [Work(feeds[first : first + 2], draw) for first in range(0, len(feeds), 2)]
        for _ in range(
            1 + USES_BEFORE_CAPTURE * self.subject.placement.on_gpu
        ):  # until it is captured
            self.runner.run(works)
        device = self.subject.placement.device
        return seconds(lambda: self.runner.run(works), device, self.repeats)

    def pictures(self, grid: Grid, batch: int, **changes: Any) -> tuple[float, float]:
        """Seconds of sampling alone, and with prefill, for `batch` pictures together."""
        self._filled = 0
        warm_up = grid if self.subject.placement.on_gpu else Grid(1, 2)
        for turn, size in enumerate((warm_up, grid)):
            engine = self.subject.engine(self.runner, batch)
            specs = [self.subject.picture(size, seed + turn * batch) for seed in range(batch)]
            self.reserve(1 + batch * sum(specs[0].lengths.slots(grid.tokens + 2)))
            began = time.perf_counter()
            for spec in specs:
                engine.submit(replace(spec, **changes))
            while engine.busy:
                engine.step()
        return engine.usage.seconds["sample"], time.perf_counter() - began
