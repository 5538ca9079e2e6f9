"""Every fixed target, in one table. The code that measures knows none of them."""

from collections.abc import Set
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from emu_gen.bench.report import Figure


class Target(NamedTuple):
    measure: str  # a figure's name, in which ? and * are wildcards
    relation: str
    bound: float
    conditions: str = ""  # words that must all be among `BenchModel.conditions`


TARGETS = (
    Target("error of the memory estimate", "≤", 15),
    Target("peak memory of a * edit, int4 with int8 cache", "≤", 22, "full cuda"),
    Target("the * in use", "≥", 1),
    Target("a pass at 10× the context", "≤", 10),
    Target("a pass with 10× the cache, unused", "≤", 1.1),  # the same time, but for noise
    Target("--window auto against serial, greedy", "≤", 1.05),
    Target("that against the baseline", "≥", 2.5, "medium float32 cpu"),
    Target("that against the baseline", "≥", 6, "medium int8 cpu"),
    Target("pictures a second, batch 8 against 1", "≥", 2, "medium float32 cpu"),
    Target("diagonals against serial raster order, 16?16", "≥", 2.5, "medium-flash int8 cpu"),
    Target("bandwidth used at window 1", "≥", 80, "full bfloat16 H100"),
    Target("window 32 against window 1", "≤", 1.3, "full bfloat16 H100"),
    Target("a pass at window 32", "≤", 17, "full fp8 H100"),
    Target("a pass at window 1", "≤", 12, "full int4 H100"),
    Target("sampling a 64?64 picture, by diagonals", "≤", 4, "full-flash bfloat16 H100"),
    Target("sampling a 64?64 picture, by diagonals", "≤", 2.6, "full-flash fp8 H100"),
    Target("a 64?64 picture in a batch of 8", "≤", 1, "full-flash fp8 H100"),
    Target("2 rows, against llama.cpp", "≥", 1, "medium"),
    Target("16 rows, against llama.cpp", "≥", 2, "medium int8"),
    Target("64 rows, against llama.cpp", "≥", 2.5, "medium int8"),
    Target("128 rows, against llama.cpp", "≥", 2.5, "medium int8"),
    Target("* rows, against llama.cpp", "≥", 1, "medium int4"),
    Target("codes a pass at window 32", "≥", 3, "demo"),
    Target("time at --window auto against serial", "≤", 1.05),
    Target("that against plain eager", "≥", 3, "cuda"),
    Target("that against plain eager", ">", 1, "cpu"),
    Target("bfloat16 against our float32", ">", 1),
    Target("agreement *", "≥", 40),
    Target("extra for the first picture at a new size", "≤", 1),
    Target("memory at 10× the pixels", "≤", 10),
    Target("memory of the codebook search at 64?64", "≤", 300),
    Target("the demo's score, *, float32", "≥", 90),
    Target("KL on *SmolLM2*, int8", "≤", 0.01),
)


def with_target(figure: Figure, conditions: Set[str]) -> Figure:
    """The first target that applies, if any does."""
    for target in TARGETS:
        applies = set(target.conditions.split()) <= conditions
        if applies and fnmatchcase(figure.measure, target.measure):
            return replace(figure, target=(target.relation, target.bound))
    return figure
