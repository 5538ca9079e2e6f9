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
from emu_gen.bench.process import in_new_processes
from emu_gen.bench.report import Figure
from emu_gen.checkpoint.load import cpu_has_bfloat16
from emu_gen.model.devices import KINDS
from emu_gen.sizes import Grid
from vq_decoder import Codec, VQConfig, VQModel, checkpoint
from vq_decoder.model import random_model, to_pixels
from vq_decoder.trial import decibels

Source = VQConfig | str | Path  # noise weights of a config, or a folder
MB = 1e6


def figures(source: Source, device: torch.device, compile: bool) -> Iterator[Figure]:
    on_cpu = not KINDS[device.type].wide
    grid, repeats = (Grid(8, 8), 3) if on_cpu else (Grid(51, 80), 10)
    described = source.to_dict() if isinstance(source, VQConfig) else str(source)
    starts = in_new_processes(__name__, [described, str(device), grid, compile], 1 + compile)
    model = _model(source, device)
    codes = _codes(model.config, grid)

    # The baseline goes first, because the codec rearranges the weights. It keeps PyTorch's
    # defaults, as BAAI's script does, so on a GPU its convs have the benefit of TF32.
    @torch.no_grad()
    def plain() -> Tensor:
        return to_pixels(model.decode(codes.to(device))).cpu()

    expected, baseline = plain(), seconds(plain, device, repeats)
    baseline_bytes = peak_bytes(plain, device)
    yield Figure(f"decoding {grid}, plain eager float32", baseline, "s")

    codec = Codec(model, compile=compile)
    pixels, ours = codec.decode(codes), seconds(partial(codec.decode, codes), device, repeats)
    yield Figure(f"decoding {grid}", ours, "s")
    yield Figure("that against plain eager", baseline / ours, "× faster")
    yield Figure("agreement with it", _agreement(pixels, expected), "dB")
    if on_cpu and cpu_has_bfloat16():  # as it decodes beside a quantised model
        half = partial(Codec(model, half="bfloat16").decode, codes)
        yield Figure("agreement in bfloat16", _agreement(half(), pixels), "dB")
        yield Figure("bfloat16 against our float32", ours / seconds(half, device), "× faster")

    other = partial(codec.decode, _codes(model.config, Grid(grid.rows + 1, grid.columns - 3)))
    extra = seconds(other, device, 1) - seconds(other, device, 1 if on_cpu else repeats)
    yield Figure("extra for the first picture at a new size", extra, "s")
    for name, start in zip(("cold", "warm"), starts, strict=False):
        yield Figure(f"{name} start, with the first picture", start, "s")
    yield Figure("memory to decode, plain eager", baseline_bytes / MB, "MB")
    yield from _memory(codec, model, grid)


def _memory(codec: Codec, model: VQModel, grid: Grid) -> Iterator[Figure]:
    def decoding(rows: int, columns: int) -> int:
        codes = _codes(codec.config, Grid(rows, columns))
        return peak_bytes(partial(codec.decode, codes), codec.device)

    yield Figure("memory to decode", decoding(*grid) / MB, "MB")
    rows, columns = grid.rows // 2, grid.columns // 2
    growth = decoding(2 * rows, 5 * columns) / decoding(rows, columns)
    yield Figure("memory at 10× the pixels", growth, "×")
    latents = torch.randn(1, codec.config.embed_dim, 64, 64, device=codec.device)
    search = peak_bytes(partial(model.quantize.search, latents), codec.device)
    yield Figure("memory of the codebook search at 64*64", search / MB, "MB")


def _agreement(pixels: Tensor, expected: Tensor) -> float:
    return min(decibels(pixels, expected, 255.0), 999)  # JSON has no infinity


def _model(source: Source, device: str | torch.device) -> VQModel:
    if isinstance(source, VQConfig):
        return random_model(source, device)
    return checkpoint.load(source, device)


def _codes(config: VQConfig, grid: Grid) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(config.codebook_size, (1, *grid), generator=generator)


def _time_start(job: str) -> float:
    """Loading and the first picture, in a new process."""
    described, device, grid, compile = json.loads(job)
    source = VQConfig.from_dict(described) if isinstance(described, dict) else described
    began = time.perf_counter()
    codec = Codec(_model(source, device), compile=compile)
    codec.decode(_codes(codec.config, Grid(*grid)))
    return time.perf_counter() - began


if __name__ == "__main__":
    print(_time_start(sys.argv[1]))
