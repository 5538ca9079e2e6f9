"""The language model's rows: each precision's passes, beside the baseline and the bandwidth."""

from collections.abc import Callable, Iterator

import torch

from emu_gen.bench.baseline import Baseline
from emu_gen.bench.measure import seconds
from emu_gen.bench.passes import Timer
from emu_gen.bench.report import Row
from emu_gen.bench.subject import PROMPT_LENGTHS, Subject, release
from emu_gen.engine.cost import pass_weight_bytes
from emu_gen.engine.methods.window import assumed_codes
from emu_gen.engine.runner import Runner
from emu_gen.engine.sampling import Sampling
from emu_gen.model.cache import slot_bytes
from emu_gen.sizes import PRESETS, Grid

BATCH = 8
ROUNDS = 3  # for ratios that should be near 1, which a single timing's noise would decide
PICTURE = PRESETS[1, 1]
ASSUMED_CODES = round(assumed_codes(64), 1)

_TARGETS = {  # by shape, precision and kind of device
    ("medium", "float32", "cpu"): {"sampling": 2.5, "batch": 2.0},
    ("medium", "int8", "cpu"): {"sampling": 6.0},
    ("full", "bfloat16", "H100"): {"bandwidth": 80.0, "wide": 1.3},
    ("full", "fp8", "H100"): {"window 32": 17.0},
    ("full", "int4", "H100"): {"window 1": 12.0},
}


def bandwidth(device: torch.device) -> float:
    """Bytes a second: the best of reading, and of copying, far more than any cache holds."""
    data = torch.ones(2**29 if device.type == "cuda" else 2**27, device=device)
    other, vector = data.clone(), data[:4096]
    trials: list[tuple[int, Callable[[], object]]] = [
        (data.nbytes, data.sum),
        (data.nbytes, lambda: data.view(-1, 4096) @ vector),
        (2 * data.nbytes, lambda: other.copy_(data)),
    ]
    return max(size / min(seconds(run, device, 1) for _ in range(5)) for size, run in trials)


def pass_bytes(subject: Subject, context: int) -> int:
    """What a serial pass has to read: the layers, the codes' head, and both branches' caches."""
    config, placement = subject.share, subject.placement
    return pass_weight_bytes(config, placement) + 2 * context * slot_bytes(config, placement)


class Speed:
    def __init__(self, device: torch.device, grid: Grid, context: int) -> None:
        self.grid, self.context = grid, context
        self.bandwidth = bandwidth(device)
        self._baseline: float | None = None  # seconds for the picture
        self._machine = device.type
        if device.type == "cuda" and "H100" in torch.cuda.get_device_name(device):
            self._machine = "H100"

    def baseline(self, subject: Subject) -> Iterator[Row]:
        baseline = Baseline(subject.model())
        self._baseline = baseline.seconds(PROMPT_LENGTHS, self.grid.tokens)
        yield Row(f"sampling a {self.grid} picture", self._baseline, "s")
        token = baseline.seconds([self.context] * 2, 8) / 8
        yield Row(f"a token, after {self.context:,}", 1e3 * token, "ms")
        yield Row("a 1024×1024 picture", token * PICTURE.tokens, "s", kind="projected")

    def ours(self, subject: Subject, runner: Runner, thorough: bool) -> Iterator[Row]:
        for name, passed, detail in runner.checks:
            yield Row(f"the {name} is in use", float(passed), "" if passed else detail, ("≥", 1))
        timer = Timer(subject, runner, self.context)
        yield Row(f"prefill of {self.context:,} tokens", timer.prefill(), "tokens/s")
        yield from self._windows(timer)
        if thorough:
            yield from self._lengths(timer)
        yield from self._batches(timer)
        yield from self._pictures(timer, thorough)

    def _target(self, timer: Timer, name: str, relation: str) -> tuple[str, float] | None:
        subject = timer.subject
        targets = _TARGETS.get((str(subject.shape), subject.label, self._machine), {})
        return (relation, targets[name]) if name in targets else None

    def _windows(self, timer: Timer) -> Iterator[Row]:
        times = {window: timer.one_pass(window) for window in (1, 8, 32, 64)}
        for window, time in times.items():
            name = f"window {window}"
            yield Row(f"a pass at {name}", 1e3 * time, "ms", self._target(timer, name, "≤"))
        share = 100 * pass_bytes(timer.subject, self.context) / times[1] / self.bandwidth
        yield Row("bandwidth used at window 1", share, "%", self._target(timer, "bandwidth", "≥"))
        wide = times[32] / times[1]
        yield Row("window 32 against window 1", wide, "×", self._target(timer, "wide", "≤"))
        yield Row("a 1024×1024 picture, serial", times[1] * PICTURE.codes, "s", kind="projected")
        if timer.subject.placement.on_gpu:
            name = f"the same at window 64, if {ASSUMED_CODES} codes settle a pass"
            yield Row(name, times[64] * PICTURE.codes / ASSUMED_CODES, "s", kind="projected")

    def _has_room(self, timer: Timer, sequences: int) -> bool:
        release()
        subject = timer.subject
        size = sequences * timer.stride * slot_bytes(subject.share, subject.placement)
        return 1.1 * size + 2**30 < subject.room()

    def _lengths(self, timer: Timer) -> Iterator[Row]:
        def best(cached: int) -> float:
            return min(timer.one_pass(1, cached=cached) for _ in range(ROUNDS))

        short, long = best(max(1, self.context // 10)), best(self.context)
        yield Row("a pass at 10× the context", long / short, "×", ("≤", 10))
        name = "a pass with 10× the cache, unused"
        if not self._has_room(timer, 18):
            yield Row(name, None, "does not fit")
            return
        timer.reserve(20 * timer.stride)
        yield Row(name, best(self.context) / long, "×", ("≤", 1.1))  # the same, but for noise

    def _batches(self, timer: Timer) -> Iterator[Row]:
        fits = timer.slots > 2 * BATCH * timer.stride or self._has_room(timer, 2 * BATCH)
        for window in (1, 8):
            name = f"a pass at window {window}, batch {BATCH}"
            if fits:
                yield Row(name, 1e3 * timer.one_pass(window, BATCH), "ms")
            else:
                yield Row(name, None, "does not fit")

    def _pictures(self, timer: Timer, thorough: bool) -> Iterator[Row]:
        sampling, alone = timer.pictures(self.grid, 1)
        yield Row(f"sampling a {self.grid} picture, serial", sampling, "s")
        if self._baseline is not None:
            target = self._target(timer, "sampling", "≥")
            yield Row("that against the baseline", self._baseline / sampling, "× faster", target)
        # Greedy codes share no noise, so on random weights no guess holds: the worst case.
        turns = [
            timer.pictures(self.grid, 1, codes=Sampling(1), window=window)[0]
            for window in (1, None) * ROUNDS
        ]
        serial, auto = min(turns[::2]), min(turns[1::2])
        yield Row("--window auto against serial, greedy", auto / serial, "× the time", ("≤", 1.05))
        if thorough:
            gain = BATCH * alone / timer.pictures(self.grid, BATCH)[1]
            name = f"pictures a second, batch {BATCH} against 1"
            yield Row(name, gain, "×", self._target(timer, "batch", "≥"))
