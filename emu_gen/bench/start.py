"""Start-up time and peak memory, which only a new process can show."""

import json
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, replace

import torch
from PIL import Image

from emu_gen.bench.model import BenchModel, release
from emu_gen.bench.process import in_new_processes, peak_resident_bytes
from emu_gen.bench.report import Figure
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


def _edit(model: BenchModel, grid: Grid) -> JobSpec:
    return model.picture(grid, 0, image_tokens(model.vocabulary, grid, [0] * grid.codes))


def estimate(model: BenchModel, grid: Grid, tight: bool = False) -> int:
    """For an edit with one reference. `tight` has the VQ network work in strips."""
    spec, placement = _edit(model, grid), model.placement
    rows = min(sum(map(len, spec.prompts)), prefill_chunk(placement))
    window = WINDOWS[-1] if placement.kind.wide else 1
    demand = memory.Demand(sum(spec.lengths.slots(grid.tokens)), rows, window, grid, grid)
    config, vq_config = model.config, model.vq_config
    return memory.estimate(config, vq_config, placement, demand, low_memory=tight).total


def figures(model: BenchModel, grid: Grid, tight: bool = False) -> Iterator[Figure]:
    release()
    device = model.placement.device
    others = _card_bytes(device) if model.placement.kind.cuda_api else 0
    job = [asdict(model.options), model.shape, grid, tight, others]
    twice = model.placement.compile and not tight
    runs = in_new_processes(__name__, job, 1 + twice)
    if not tight:
        doing = "loading" if model.checkpoint else "making"
        yield Figure("start.weights", f"{doing} the weights", runs[-1]["weights"], "s")
        for name, run in zip(("cold", "warm"), runs, strict=False):
            yield Figure(
                f"start.{name}", f"a {name} start, without {doing} weights", run["start"], "s"
            )
    peak = runs[-1]["peak"]
    yield Figure("memory.peak", f"peak memory of a {grid} edit, {model.label}", peak / GIB, "GiB")
    error = abs(estimate(model, grid, tight) / peak - 1)
    yield Figure("memory.estimate_error", "error of the memory estimate", 100 * error, "%")


def _card_bytes(device: torch.device) -> int:
    free, total = torch.cuda.mem_get_info(device)
    return total - free


def _measure(job: str) -> dict[str, float]:
    options, shape, sides, tight, others = json.loads(job)
    model, grid = BenchModel(ModelOptions(**options), shape), Grid(*sides)
    placement, began = model.placement, time.perf_counter()
    transformer, home = model.transformer(), "cpu" if placement.offload else placement.device
    settings = {
        "compile": placement.compile and placement.kind.triton,
        "half": decoding_precision(placement),
        "low_memory": tight or None,
    }
    if model.checkpoint:
        codec = Codec.load(model.checkpoint.fetch_vq(), home, **settings)  # type: ignore[arg-type]
    else:
        codec = Codec.random(model.vq_config, home, **settings)  # type: ignore[arg-type]
        if placement.kind.cuda_api:
            torch.cuda.reset_peak_memory_stats(placement.device)  # making noise is not loading
    loaded, spec = time.perf_counter(), _edit(model, grid)
    engine, images = model.engine(Runner(transformer, placement)), ImageCodec(codec, placement)
    images.warm_up(grid)
    engine.warm_up(sum(spec.lengths.slots(spec.lengths.room(model.config.max_positions))))
    ready = time.perf_counter()

    image = images.encode(Unencoded(grid, Image.effect_noise((64, 64), 50).convert("RGB")))
    engine.submit(replace(spec, window=None))
    while engine.busy and engine.usage.passes < PASSES:
        engine.step()
    images.decode(image)
    return {"weights": loaded - began, "start": ready - loaded, "peak": _peak(model) - others}


def _peak(model: BenchModel) -> int:
    """Of the whole process, as `nvidia-smi` or `top` would show it."""
    device = model.placement.device
    if model.placement.kind.cuda_api:
        returned = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
        return _card_bytes(device) + returned
    return peak_resident_bytes()


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1])))
