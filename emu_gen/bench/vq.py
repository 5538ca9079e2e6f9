"""The VQ network's speed and memory, beside the same weights run plainly in eager float32."""

import json
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from emu_gen.bench.measure import peak_bytes, seconds
from emu_gen.bench.model import release
from emu_gen.bench.process import in_new_processes
from emu_gen.bench.report import Figure
from emu_gen.checkpoint.load import cpu_has_bfloat16
from emu_gen.model.devices import KINDS
from emu_gen.sizes import Grid
from vq_decoder import Codec, VQConfig, VQModel, checkpoint
from vq_decoder.model import random_model, to_pixels
from vq_decoder.trial import decibels

Weights = VQConfig | str | Path  # noise weights of a config, or a folder
MB = 1e6


def figures(weights: Weights, device: torch.device, compile: bool) -> Iterator[Figure]:
    on_cpu = not KINDS[device.type].wide
    grid, repeats = (Grid(8, 8), 3) if on_cpu else (Grid(51, 80), 10)
    model = _model(weights, device)
    codes = _codes(model.config, grid)

    # The baseline goes first, because the codec rearranges the weights. It keeps PyTorch's
    # defaults, as BAAI's script does, so on a GPU its convs have the benefit of TF32.
    @torch.no_grad()
    def plain() -> Tensor:
        return to_pixels(model.decode(codes.to(device))).cpu()

    expected, baseline = plain(), seconds(plain, device, repeats)
    baseline_bytes = peak_bytes(plain, device)
    yield Figure("vq.plain", f"decoding {grid} in plain eager float32", baseline, "s")

    codec = Codec(model, compile=compile)
    pixels, ours = codec.decode(codes), seconds(partial(codec.decode, codes), device, repeats)
    yield Figure("vq.decode", f"decoding {grid}", ours, "s")
    yield Figure("vq.against_plain", "decoding, against plain eager", baseline / ours, "× faster")
    yield Figure(
        "vq.agreement", "agreement with plain eager", decibels(pixels, expected, 255), "dB"
    )
    if on_cpu and cpu_has_bfloat16():  # as it decodes beside a quantised model
        half = partial(Codec(model, half="bfloat16").decode, codes)
        label = "decoding in bfloat16, against float32"
        yield Figure("vq.bfloat16.agreement", label, decibels(half(), pixels, 255), "dB")
        yield Figure("vq.bfloat16.against_float32", label, ours / seconds(half, device), "× faster")

    other = partial(codec.decode, _codes(model.config, Grid(grid.rows + 1, grid.columns - 3)))
    extra = seconds(other, device, 1) - seconds(other, device, 1 if on_cpu else repeats)
    yield Figure("vq.new_size", "extra time for the first picture of a new size", extra, "s")
    yield Figure("vq.memory.plain", "memory to decode in plain eager", baseline_bytes / MB, "MB")
    yield from _memory(codec, model, grid)

    release()  # The starts come last, because a cold one compiles everything again.
    described = weights.to_dict() if isinstance(weights, VQConfig) else str(weights)
    starts = in_new_processes(__name__, [described, str(device), grid, compile], 1 + compile)
    for name, start in zip(("cold", "warm"), starts, strict=False):
        yield Figure(f"vq.start.{name}", f"a {name} start, with the first picture", start, "s")


def _memory(codec: Codec, model: VQModel, grid: Grid) -> Iterator[Figure]:
    def decoding(rows: int, columns: int) -> int:
        codes = _codes(codec.config, Grid(rows, columns))
        return peak_bytes(partial(codec.decode, codes), codec.device)

    yield Figure("vq.memory", "memory to decode", decoding(*grid) / MB, "MB")
    rows, columns = grid.rows // 2, grid.columns // 2
    growth = decoding(2 * rows, 5 * columns) / decoding(rows, columns)
    yield Figure("vq.memory.growth", "memory to decode 10× the pixels", growth, "×")
    latents = torch.randn(1, codec.config.embed_dim, 64, 64, device=codec.device)
    search = peak_bytes(partial(model.quantize.search, latents), codec.device)
    yield Figure("vq.memory.search", "memory of the codebook search at 64*64", search / MB, "MB")


def _model(weights: Weights, device: str | torch.device) -> VQModel:
    if isinstance(weights, VQConfig):
        return random_model(weights, device)
    return checkpoint.load(weights, device)


def _codes(config: VQConfig, grid: Grid) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(config.codebook_size, (1, *grid), generator=generator)


def _time_start(job: str) -> float:
    """Loading and the first picture, in a new process."""
    described, device, grid, compile = json.loads(job)
    weights = VQConfig.from_dict(described) if isinstance(described, dict) else described
    began = time.perf_counter()
    codec = Codec(_model(weights, device), compile=compile)
    codec.decode(_codes(codec.config, Grid(*grid)))
    return time.perf_counter() - began


if __name__ == "__main__":
    print(_time_start(sys.argv[1]))
