"""The language model's figures: each precision's passes, beside the baseline and the bandwidth."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

import torch

from emu_gen.bench.baseline import DiagonalBaseline, RasterBaseline
from emu_gen.bench.measure import seconds
from emu_gen.bench.model import PROMPT_LENGTHS, BenchModel, release
from emu_gen.bench.passes import PassTimer, picture_seconds, slots_for
from emu_gen.bench.report import Figure
from emu_gen.bench.shapes import FLASH
from emu_gen.engine.cost import pass_weight_bytes
from emu_gen.engine.methods.window import assumed_codes
from emu_gen.engine.runner import Runner
from emu_gen.engine.sampling import Sampling
from emu_gen.model.cache import slot_bytes
from emu_gen.model.devices import KINDS
from emu_gen.sizes import PRESETS, Grid

BATCH = 8
ROUNDS = 3  # for ratios that should be near 1, which a single timing's noise would decide
PICTURE = PRESETS[1, 1]
ASSUMED_CODES = round(assumed_codes(64), 1)


def bandwidth(device: torch.device) -> float:
    """Bytes a second: the best of reading, and of copying, far more than any cache holds."""
    data = torch.ones(2**29 if KINDS[device.type].own_memory else 2**27, device=device)
    other, vector = data.clone(), data[:4096]
    trials: list[tuple[int, Callable[[], object]]] = [
        (data.nbytes, data.sum),
        (data.nbytes, lambda: data.view(-1, 4096) @ vector),
        (2 * data.nbytes, lambda: other.copy_(data)),
    ]
    return max(size / min(seconds(run, device, 1) for _ in range(5)) for size, run in trials)


def pass_bytes(model: BenchModel, context: int) -> int:
    """What a serial pass has to read: the layers, the codes' head, and both branches' caches."""
    config, placement = model.share, model.placement
    return pass_weight_bytes(config, placement) + 2 * context * slot_bytes(config, placement)


class Speed:
    def __init__(self, device: torch.device, grid: Grid, context: int) -> None:
        self.grid, self.context = grid, context
        self.bandwidth = bandwidth(device)
        self._baseline: float | None = None  # seconds for the picture

    def baseline(self, model: BenchModel) -> Iterator[Figure]:
        name = f"sampling a {self.grid} picture"
        if model.is_diagonal:
            self._baseline = DiagonalBaseline(model.transformer()).seconds(
                PROMPT_LENGTHS, self.grid
            )
            yield Figure(name, self._baseline, "s")
            return
        baseline = RasterBaseline(model.transformer())
        self._baseline = baseline.seconds(PROMPT_LENGTHS, self.grid.tokens)
        yield Figure(name, self._baseline, "s")
        token = baseline.seconds([self.context] * 2, 8) / 8
        yield Figure(f"a token, after {self.context:,}", 1e3 * token, "ms")
        yield Figure("a 1024×1024 picture", token * PICTURE.tokens, "s", kind="projected")

    def ours(self, model: BenchModel, thorough: bool) -> Iterator[Figure]:
        """`thorough` adds what depends little on the precision."""
        with closing(model.runner()) as runner:
            for name, passed, detail in runner.checks:
                verb = "are" if name.endswith("s") else "is"
                yield Figure(f"the {name} {verb} in use", float(passed), "" if passed else detail)
            timer = PassTimer(model, runner, self.context)
            yield Figure(f"prefill of {self.context:,} tokens", timer.prefill(), "tokens/s")
            yield from self._passes(timer)
            if thorough:
                yield from self._lengths(timer)
            yield from _projections(timer)
            sampling, alone = picture_seconds(model, runner, self.grid)
            order = "by diagonals" if model.is_diagonal else "serial"
            yield Figure(f"sampling a {self.grid} picture, {order}", sampling, "s")
            if self._baseline is not None:
                yield Figure("that against the baseline", self._baseline / sampling, "× faster")
            if not model.is_diagonal:
                yield self._worst_case_of_auto(model, runner)
            if thorough:
                yield from self._batch_of_pictures(timer, alone)
        if model.shape and model.is_diagonal:
            backbone = replace(model, shape=model.shape.removesuffix(FLASH))
            with closing(backbone.runner()) as runner:
                serial, _ = picture_seconds(backbone, runner, self.grid)
            yield Figure("that picture in serial raster order, on the backbone alone", serial, "s")
            name = f"diagonals against serial raster order, {self.grid}"
            yield Figure(name, serial / sampling, "× faster")

    def _passes(self, timer: PassTimer) -> Iterator[Figure]:
        unit = "diagonal" if timer.model.is_diagonal else "window"
        times = {width: timer.one_pass(width) for width in (1, 8, 32, 64)}
        for width, time in times.items():
            yield Figure(f"a pass at {unit} {width}", 1e3 * time, "ms")
        share = pass_bytes(timer.model, self.context) / times[1] / self.bandwidth
        yield Figure(f"bandwidth used at {unit} 1", 100 * share, "%")
        yield Figure(f"{unit} 32 against {unit} 1", times[32] / times[1], "×")
        for width in (1, 8):
            name = f"a pass at {unit} {width}, batch {BATCH}"
            if _has_room(timer, slots_for(2 * BATCH, self.context)):
                yield Figure(name, 1e3 * timer.one_pass(width, BATCH), "ms")
            else:
                yield Figure(name, None, "does not fit")

    def _lengths(self, timer: PassTimer) -> Iterator[Figure]:
        def best(cached: int) -> float:
            return min(timer.one_pass(1, cached=cached) for _ in range(ROUNDS))

        short, long = best(max(1, self.context // 10)), best(self.context)
        yield Figure("a pass at 10× the context", long / short, "×")
        name = "a pass with 10× the cache, unused"
        if _has_room(timer, slots := slots_for(20, self.context)):
            timer.runner.reserve(slots)
            yield Figure(name, best(self.context) / long, "×")
        else:
            yield Figure(name, None, "does not fit")

    def _worst_case_of_auto(self, model: BenchModel, runner: Runner) -> Figure:
        """Greedy codes share no noise, so on random weights no guess holds."""
        turns = [
            picture_seconds(model, runner, self.grid, codes=Sampling(1), window=window)[0]
            for window in (1, None) * ROUNDS
        ]
        serial, auto = min(turns[::2]), min(turns[1::2])
        return Figure("--window auto against serial, greedy", auto / serial, "× the time")

    def _batch_of_pictures(self, timer: PassTimer, alone: float) -> Iterator[Figure]:
        name = f"pictures a second, batch {BATCH} against 1"
        if not _has_room(timer, slots_for(2 * BATCH, self.grid.tokens)):
            yield Figure(name, None, "does not fit")
            return
        each = picture_seconds(timer.model, timer.runner, self.grid, BATCH)[1] / BATCH
        yield Figure(f"a {self.grid} picture in a batch of {BATCH}", each, "s")
        yield Figure(name, alone / each, "×")


def _projections(timer: PassTimer) -> Iterator[Figure]:
    """Whole pictures, from a pass halfway through each: attention's cost grows linearly."""
    model = timer.model
    for side in (PICTURE.rows // 2, PICTURE.rows):
        name, halfway = f"a {16 * side}×{16 * side} picture", PROMPT_LENGTHS[0] + side**2 // 2
        # How it is sampled: the width of a pass, and the number of passes.
        ways: dict[str, tuple[int, float]] = {"serial": (1, side**2)}
        if model.is_diagonal:
            ways = {"by diagonals": (side // 2, 2 * side - 1)}
        elif model.placement.kind.wide:
            assumption = f"window 64, if {ASSUMED_CODES} codes settle a pass"
            ways[assumption] = (64, side**2 / ASSUMED_CODES)
        for way, (width, passes) in ways.items():
            if _has_room(timer, slots_for(2, halfway)):
                time = passes * timer.one_pass(width, cached=halfway)
                yield Figure(f"{name}, {way}", time, "s", kind="projected")
            else:
                yield Figure(f"{name}, {way}", None, "does not fit")


def _has_room(timer: PassTimer, slots: int) -> bool:
    release()
    model, more = timer.model, slots - timer.runner.slots
    return more <= 0 or 1.1 * more * slot_bytes(model.share, model.placement) + 2**30 < model.room()
