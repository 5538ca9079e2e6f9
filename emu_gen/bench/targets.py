"""Every fixed target, in one table. The code that measures knows none of them."""

from collections.abc import Set
from dataclasses import replace
from typing import NamedTuple

from emu_gen.bench.report import Figure


class Target(NamedTuple):
    id: str  # of a figure
    relation: str
    bound: float
    # Separated by commas. Each must be the timed grid, or among `BenchModel.conditions`.
    conditions: str = ""


TARGETS = (
    Target("memory.estimate_error", "≤", 15),
    Target("memory.peak", "≤", 22, "full, cuda, int4 with int8 cache"),
    Target("fast_paths.refused", "≤", 0),
    Target("pass.longer_context", "≤", 10),
    Target("pass.unused_cache", "≤", 1.1),  # the same time, but for noise
    Target("auto.greedy_against_serial", "≤", 1.05),
    Target("picture.against_baseline", "≥", 2.5, "medium, float32, cpu"),
    Target("picture.against_baseline", "≥", 6, "medium, int8, cpu"),
    Target("batch.against_one", "≥", 2, "medium, float32, cpu"),
    Target("picture.against_raster", "≥", 2.5, "medium-flash, int8, cpu, 16*16"),
    Target("picture.lag.4.against_serial", "≥", 2, "medium, int8, cpu, 32*32"),
    Target("picture.lag.4", "≤", 2, "4b, bfloat16, H100, 64*64"),
    Target("picture.lag.8", "≤", 10, "full, fp8, H100, 64*64"),
    Target("pass.bandwidth", "≥", 80, "full, bfloat16, H100"),
    Target("pass.32_against_1", "≤", 1.3, "full, bfloat16, H100"),
    Target("pass.32", "≤", 17, "full, fp8, H100"),
    Target("pass.1", "≤", 12, "full, int4, H100"),
    Target("picture", "≤", 4, "full-flash, bfloat16, H100, 64*64"),
    Target("picture", "≤", 2.6, "full-flash, fp8, H100, 64*64"),
    Target("batch.picture", "≤", 1, "full-flash, fp8, H100, 64*64"),
    Target("llama.ratio.2", "≥", 1, "medium"),
    Target("llama.ratio.16", "≥", 2, "medium, int8"),
    *(Target(f"llama.ratio.{rows}", "≥", 2.5, "medium, int8") for rows in (64, 128)),
    *(Target(f"llama.ratio.{rows}", "≥", 1, "medium, int4") for rows in (16, 64, 128)),
    Target("codes_a_pass.32", "≥", 3, "demo"),
    Target("auto.against_serial", "≤", 1.05),
    Target("vq.against_plain", "≥", 3, "cuda"),
    Target("vq.against_plain", ">", 1, "cpu"),
    Target("vq.bfloat16.against_float32", ">", 1),
    Target("vq.agreement", "≥", 40),
    Target("vq.bfloat16.agreement", "≥", 40),
    Target("vq.new_size", "≤", 1),
    Target("vq.memory.growth", "≤", 10),
    Target("vq.memory.search", "≤", 300),
    *(Target(f"score.{task}.float32", "≥", 90) for task in ("draw", "edit", "mask")),
    Target("smollm2.int8.unguided", "≤", 0.01),
    *(
        Target(f"smollm2.{scheme}.guidance5.lower_by", "≥", factor)
        for scheme, factor in {"bfloat16": 2, "fp8": 3, "int8": 4, "int4_calibrated": 2}.items()
    ),
)


def with_target(figure: Figure, conditions: Set[str]) -> Figure:
    """The first target that applies, if any does."""
    for target in TARGETS:
        needed = set(filter(None, target.conditions.split(", ")))
        if target.id == figure.id and needed <= conditions:
            return replace(figure, target=(target.relation, target.bound))
    return figure
