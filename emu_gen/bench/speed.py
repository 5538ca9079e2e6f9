"""The language model's figures: each precision's passes, beside the baseline and the bandwidth."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from time import perf_counter

import torch

from emu_gen.bench import adapters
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
from emu_gen.model.linear import self_check
from emu_gen.sizes import PRESETS, Grid

BATCH = 8
ROUNDS = 3  # for ratios that should be near 1, which a single timing's noise would decide
PICTURE = PRESETS[1, 1]
NO_ROOM = "does not fit"
# The codes that a pass at window 64 settles, if the assumed guesses hold and if half of them do.
ASSUMED_CODES = {"assumed": assumed_codes(64), "half": (1 + assumed_codes(64)) / 2}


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
        self.bandwidth_figure = Figure(
            "bandwidth", "memory bandwidth", self.bandwidth / 1e9, "GB/s"
        )
        self._baseline: float | None = None  # seconds for the picture

    def baseline(self, model: BenchModel) -> Iterator[Figure]:
        label = f"the baseline's sampling of a {self.grid} picture"
        if model.is_diagonal:
            diagonals = DiagonalBaseline(model.transformer())
            self._baseline = diagonals.seconds(PROMPT_LENGTHS, self.grid)
            yield Figure("baseline.picture", label, self._baseline, "s")
            return
        baseline = RasterBaseline(model.transformer())
        self._baseline = baseline.seconds(PROMPT_LENGTHS, self.grid.tokens)
        yield Figure("baseline.picture", label, self._baseline, "s")
        token = baseline.seconds([self.context] * 2, 8) / 8
        label = f"a token of the baseline, after {self.context:,}"
        yield Figure("baseline.token", label, 1e3 * token, "ms")
        label, whole = "a 1024×1024 picture of the baseline", token * PICTURE.tokens
        yield Figure("baseline.projected.1024", label, whole, "s", kind="projected")

    def ours(self, model: BenchModel, thorough: bool) -> Iterator[Figure]:
        """`thorough` adds what depends little on the precision."""
        began = perf_counter()
        with closing(model.runner()) as runner:
            loading = perf_counter() - began
            yield refused_paths(runner)
            timer = PassTimer(model, runner, self.context)
            yield from self.passes(timer)
            if thorough:
                yield from self._lengths(timer)
            sampling, alone = picture_seconds(model, runner, self.grid)
            yield picture_figure(model, self.grid, sampling)
            if self._baseline is not None:
                label, ratio = "sampling, against the baseline", self._baseline / sampling
                yield Figure("picture.against_baseline", label, ratio, "× faster")
            if not model.is_diagonal:
                yield from self._with_lags(model, runner, sampling)
                yield self._worst_case_of_auto(model, runner)
            if thorough:
                yield from self._batch_of_pictures(timer, alone)
                yield from adapters.figures(timer, loading)
        if model.shape and model.is_diagonal:
            backbone = replace(model, shape=model.shape.removesuffix(FLASH))
            with closing(backbone.runner()) as runner:
                serial, _ = picture_seconds(backbone, runner, self.grid)
            label = f"sampling a {self.grid} picture in serial raster order, on the backbone alone"
            yield Figure("picture.raster", label, serial, "s")
            label = "diagonals, against serial raster order"
            yield Figure("picture.against_raster", label, serial / sampling, "× faster")

    def passes(self, timer: PassTimer) -> Iterator[Figure]:
        """Prefill, single passes, and the whole pictures that those project."""
        yield Figure("prefill", f"prefill of {self.context:,} tokens", timer.prefill(), "tokens/s")
        unit, times = "diagonal" if timer.model.is_diagonal else "window", {}
        for width in (1, 8, 32, 64):
            times[width] = timer.one_pass(width)
            yield Figure(f"pass.{width}", f"a pass at {unit} {width}", 1e3 * times[width], "ms")
        share = pass_bytes(timer.model, self.context) / times[1] / self.bandwidth
        yield Figure("pass.bandwidth", f"bandwidth used at {unit} 1", 100 * share, "%")
        label = f"a pass at {unit} 32, against one at {unit} 1"
        yield Figure("pass.32_against_1", label, times[32] / times[1], "×")
        yield from _projections(timer)
        for width in (1, 8):
            names = f"batch.pass.{width}", f"a pass at {unit} {width}, for {BATCH} pictures"
            if _has_room(timer, slots_for(2 * BATCH, self.context)):
                yield Figure(*names, 1e3 * timer.one_pass(width, BATCH), "ms")
            else:
                yield Figure(*names, None, detail=NO_ROOM)

    def _lengths(self, timer: PassTimer) -> Iterator[Figure]:
        def best(cached: int) -> float:
            return min(timer.one_pass(1, cached=cached) for _ in range(ROUNDS))

        short, long = best(max(1, self.context // 10)), best(self.context)
        yield Figure("pass.longer_context", "a pass at 10× the context", long / short, "×")
        names = "pass.unused_cache", "a pass with 10× the cache, unused"
        if _has_room(timer, slots := slots_for(20, self.context)):
            timer.runner.reserve(slots)
            yield Figure(*names, best(self.context) / long, "×")
        else:
            yield Figure(*names, None, detail=NO_ROOM)

    def _with_lags(self, model: BenchModel, runner: Runner, serial: float) -> Iterator[Figure]:
        for lag in (lag for lag in (8, 4) if lag < self.grid.columns):
            name, (time, _) = (
                f"picture.lag.{lag}",
                picture_seconds(model, runner, self.grid, lag=lag),
            )
            yield Figure(name, f"sampling a {self.grid} picture at lag {lag}", time, "s")
            label = f"sampling at lag {lag}, against serial"
            yield Figure(f"{name}.against_serial", label, serial / time, "× faster")

    def _worst_case_of_auto(self, model: BenchModel, runner: Runner) -> Figure:
        """Greedy codes share no noise, so on random weights no guess holds."""
        turns = [
            picture_seconds(model, runner, self.grid, codes=Sampling(1), window=window)[0]
            for window in (1, None) * ROUNDS
        ]
        serial, auto = min(turns[::2]), min(turns[1::2])
        label = "time at --window auto against serial, greedy"
        return Figure("auto.greedy_against_serial", label, auto / serial, "×")

    def _batch_of_pictures(self, timer: PassTimer, alone: float) -> Iterator[Figure]:
        names = "batch.against_one", f"pictures a second, in a batch of {BATCH} against one"
        if not _has_room(timer, slots_for(2 * BATCH, self.grid.tokens)):
            yield Figure(*names, None, detail=NO_ROOM)
            return
        each = picture_seconds(timer.model, timer.runner, self.grid, BATCH)[1] / BATCH
        yield Figure("batch.picture", f"a {self.grid} picture in a batch of {BATCH}", each, "s")
        yield Figure(*names, alone / each, "×")


def refused_paths(runner: Runner) -> Figure:
    """What the trials on loading found."""
    verdicts = [*runner.checks, *self_check(runner.forward.model)]
    refused = [f"{name}: {detail}" for name, passed, detail in verdicts if not passed]
    label = f"fast paths that failed their trials, of {len(verdicts)}"
    return Figure("fast_paths.refused", label, len(refused), detail="; ".join(refused))


def picture_figure(model: BenchModel, grid: Grid, sampling: float) -> Figure:
    order = "by diagonals" if model.is_diagonal else "serial"
    return Figure("picture", f"sampling a {grid} picture, {order}", sampling, "s")


def _projections(timer: PassTimer) -> Iterator[Figure]:
    """Whole pictures, from a pass halfway through each: attention's cost grows linearly."""
    model = timer.model
    for side in (PICTURE.rows // 2, PICTURE.rows):
        pixels, halfway = 16 * side, PROMPT_LENGTHS[0] + side**2 // 2
        # Each way of sampling: its id, its label, the width of a pass and the number of passes.
        ways: list[tuple[str, str, int, float]] = [("serial", "serial", 1, side**2)]
        if model.is_diagonal:
            ways = [("diagonals", "by diagonals", side // 2, 2 * side - 1)]
        elif model.placement.kind.wide:
            ways += [
                (name, f"window 64, if {codes:.1f} codes settle a pass", 64, side**2 / codes)
                for name, codes in ASSUMED_CODES.items()
            ]
        for name, way, width, passes in ways:
            names = f"projected.{pixels}.{name}", f"a {pixels}×{pixels} picture, {way}"
            if _has_room(timer, slots_for(2, halfway)):
                time = passes * timer.one_pass(width, cached=halfway)
                yield Figure(*names, time, "s", kind="projected")
            else:
                yield Figure(*names, None, detail=NO_ROOM)


def _has_room(timer: PassTimer, slots: int) -> bool:
    release()
    model, more = timer.model, slots - timer.runner.slots
    return more <= 0 or 1.1 * more * slot_bytes(model.share, model.placement) + 2**30 < model.room()
