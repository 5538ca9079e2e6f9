"""The VQ network's speed and memory, beside the same weights run plainly in eager float32."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from emu_gen.bench.measure import peak_bytes, seconds, timing
from emu_gen.bench.process import in_new_processes
from emu_gen.checkpoint.load import cpu_has_bfloat16
from vq_decoder import Codec, VQConfig, VQModel, checkpoint, decibels, memory
from vq_decoder.model import random_model, to_pixels

Source = VQConfig | str | Path


def measure(
    source: Source,
    device: str | torch.device,
    grid: tuple[int, int] | None = None,
    compile: bool | None = None,
) -> dict[str, Any]:
    """Every figure for a VQ folder, or for noise weights of a config, as values fit for JSON.

    `grid` is (rows, columns): by default 51*80 on a GPU and 8*8 on a CPU.
    """
    device = torch.device(device)
    on_cpu = device.type == "cpu"
    rows, columns = grid or ((8, 8) if on_cpu else (51, 80))
    compile = device.type == "cuda" if compile is None else compile
    repeats = 3 if on_cpu else 10
    starts = _starts(source, device, (rows, columns), compile)

    model = _model(source, device)
    config = model.config
    codes = _codes(config, rows, columns)
    latents = torch.randn(1, config.embed_dim, 64, 64, device=device)
    search_bytes = peak_bytes(lambda: model.quantize.search(latents), device)

    # The baseline goes first, because the codec rearranges the weights. It keeps PyTorch's
    # defaults, as BAAI's script does, so on a GPU its convs have the benefit of TF32.
    @torch.no_grad()
    def plain() -> Tensor:
        return to_pixels(model.decode(codes.to(device))).cpu()

    expected = plain()
    baseline = timing(plain, device, repeats)
    baseline_bytes = peak_bytes(plain, device)

    codec = Codec(model, compile=compile)
    pixels = codec.decode(codes)
    ours = timing(lambda: codec.decode(codes), device, repeats)
    other = _codes(config, rows + 1, max(columns - 3, 1))
    first = seconds(lambda: codec.decode(other), device, 1)
    later = seconds(lambda: codec.decode(other), device, 1 if on_cpu else repeats)

    def decode_bytes(rows: int, columns: int) -> int:
        return peak_bytes(lambda: codec.decode(_codes(config, rows, columns)), device)

    small = (max(rows // 2, 1), max(columns // 2, 1))
    large = (2 * small[0], 5 * small[1])
    estimate = memory.working_bytes(
        *(config, rows, columns),
        encode=False,
        half=device.type == "cuda",
        low_memory=False,
        device_type=device.type,
    )
    return {
        "grid": [rows, columns],
        "compile": compile,
        "decode_seconds": ours.wall,
        "baseline_seconds": baseline.wall,
        "speedup": baseline.wall / ours.wall,
        "cpu_time_speedup": baseline.cpu / ours.cpu if on_cpu else None,
        "decibels_against_baseline": decibels(pixels, expected, 255.0),
        "new_size_extra_seconds": first - later,
        **(_bfloat16(model, codes, pixels, ours.cpu) if on_cpu and cpu_has_bfloat16() else {}),
        **starts,
        "search_peak_bytes": search_bytes,
        "decode_peak_bytes": decode_bytes(rows, columns),
        "decode_estimate_bytes": estimate,
        "baseline_peak_bytes": baseline_bytes,
        "memory_1x": {"grid": list(small), "peak_bytes": decode_bytes(*small)},
        "memory_10x": {"grid": list(large), "peak_bytes": decode_bytes(*large)},
        "checks": [list(check) for check in codec.self_check()],
    }


def _bfloat16(model: VQModel, codes: Tensor, exact: Tensor, exact_time: float) -> dict[str, float]:
    """How a CPU decodes beside a quantised model, against our float32 in processor time."""
    codec = Codec(model, half="bfloat16")
    agreement = decibels(codec.decode(codes), exact, 255.0)
    taken = timing(lambda: codec.decode(codes), codec.device, 3)
    return {"bfloat16_speedup": exact_time / taken.cpu, "bfloat16_decibels": agreement}


def _model(source: Source, device: str | torch.device) -> VQModel:
    if isinstance(source, VQConfig):
        return random_model(source, device)
    return checkpoint.load(source, device)


def _codes(config: VQConfig, rows: int, columns: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(config.codebook_size, (1, rows, columns), generator=generator)


def _starts(
    source: Source, device: torch.device, grid: tuple[int, int], compile: bool
) -> dict[str, float | None]:
    """Loading and the first picture in a new process: with empty caches, then with full ones."""
    described = source.to_dict() if isinstance(source, VQConfig) else str(source)
    runs = in_new_processes(__name__, [described, str(device), grid, compile], 1 + compile)
    return {"cold_start_seconds": runs[0], "warm_start_seconds": runs[1] if compile else None}


def _time_start(job: str) -> None:
    described, device, grid, compile = json.loads(job)
    source = VQConfig.from_dict(described) if isinstance(described, dict) else described
    began = time.perf_counter()
    codec = Codec(_model(source, device), compile=compile)
    codec.decode(_codes(codec.config, *grid))
    print(time.perf_counter() - began)


if __name__ == "__main__":
    _time_start(sys.argv[1])
