"""Start-up time and peak memory, which only a new process can show."""

import json
import resource
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import torch
from PIL import Image

from emu_gen.bench.process import in_new_processes
from emu_gen.bench.report import Row
from emu_gen.bench.subject import Subject, release
from emu_gen.checkpoint import memory
from emu_gen.checkpoint.load import decoding_precision
from emu_gen.engine.engine import prefill_chunk
from emu_gen.engine.methods.window import WINDOWS
from emu_gen.engine.runner import Runner
from emu_gen.engine.spec import JobSpec
from emu_gen.options import ModelOptions
from emu_gen.pipeline.codec import ImageCodec
from emu_gen.pipeline.references import Unencoded
from emu_gen.sizes import Grid
from emu_gen.stream.writer import image_tokens
from vq_decoder import Codec

GIB = 2**30
PASSES = 12  # memory is at its peak from the first


def _edit(subject: Subject, grid: Grid) -> JobSpec:
    return subject.picture(grid, 0, image_tokens(subject.vocabulary, grid, [0] * grid.codes))


def estimate(subject: Subject, grid: Grid, tight: bool = False) -> int:
    """For an edit with one reference. `tight` has the VQ network work in strips."""
    spec, placement = _edit(subject, grid), subject.placement
    rows = min(sum(map(len, spec.prompts)), prefill_chunk(placement))
    window = WINDOWS[-1] if placement.on_gpu else 1
    demand = memory.Demand(sum(spec.lengths.slots(grid.tokens)), rows, window, grid, grid)
    config, vq_config = subject.config, subject.vq_config
    return memory.estimate(config, vq_config, placement, demand, low_memory=tight).total


def rows(subject: Subject, grid: Grid, tight: bool = False) -> Iterator[Row]:
    release()
    device = subject.placement.device
    others = _card_bytes(device) if subject.placement.on_gpu else 0
    job = [asdict(subject.options), subject.shape, grid, tight, others]
    twice = subject.placement.compile and not tight
    runs = in_new_processes(__name__, job, 1 + twice)
    if not tight:
        yield Row(
            "loading the weights" if subject.checkpoint else "making the weights",
            runs[-1]["weights"],
            "s",
        )
        for name, run in zip(("cold", "warm"), runs, strict=False):
            yield Row(f"{name} start, beside the weights", run["start"], "s")
    peak, limit = runs[-1]["peak"], ("≤", 22.0) if tight else None
    yield Row(f"peak memory of a {grid} edit, {subject.label}", peak / GIB, "GiB", limit)
    error = abs(estimate(subject, grid, tight) / peak - 1)
    yield Row("error of the memory estimate", 100 * error, "%", ("≤", 15))


def _card_bytes(device: torch.device) -> int:
    free, total = torch.cuda.mem_get_info(device)
    return total - free


def _measure(job: str) -> dict[str, float]:
    options, shape, sides, tight, others = json.loads(job)
    subject, grid = Subject(ModelOptions(**options), shape), Grid(*sides)
    placement, began = subject.placement, time.perf_counter()
    model, home = subject.model(), "cpu" if placement.offload else placement.device
    wishes = {
        "compile": placement.compile and placement.on_gpu,
        "half": decoding_precision(placement),
        "low_memory": tight or None,
    }
    if subject.checkpoint:
        codec = Codec.load(subject.checkpoint.fetch_vq(), home, **wishes)  # type: ignore[arg-type]
    else:
        codec = Codec.random(subject.vq_config, home, **wishes)  # type: ignore[arg-type]
        if placement.on_gpu:
            torch.cuda.reset_peak_memory_stats(placement.device)  # making noise is not loading
    loaded, spec = time.perf_counter(), _edit(subject, grid)
    engine, painter = subject.engine(Runner(model, placement)), ImageCodec(codec, placement)
    painter.warm_up(grid)
    engine.warm_up(sum(spec.lengths.slots(spec.lengths.room(subject.config.max_positions))))
    ready = time.perf_counter()

    image = painter.encode(Unencoded(grid, Image.effect_noise((64, 64), 50).convert("RGB")))
    engine.submit(replace(spec, window=None))
    while engine.busy and engine.usage.passes < PASSES:
        engine.step()
    painter.decode(image)
    return {"weights": loaded - began, "start": ready - loaded, "peak": _peak(subject) - others}


def _peak(subject: Subject) -> int:
    """Of the whole process, as `nvidia-smi` or `top` would show it."""
    device = subject.placement.device
    if subject.placement.on_gpu:
        returned = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
        return _card_bytes(device) + returned
    if (status := Path("/proc/self/status")).exists():  # `getrusage` counts the parent's too
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1])))
