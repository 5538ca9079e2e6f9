"""The sections of `emu-gen bench`, in an order that holds one model at a time."""

import logging
import platform
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from emu_gen import __version__
from emu_gen.bench import guessing, start
from emu_gen.bench.quality import runnable_schemes
from emu_gen.bench.report import Row
from emu_gen.bench.rows import quality_rows, vq_rows
from emu_gen.bench.speed import PICTURE, Speed
from emu_gen.bench.subject import DEMAND, Subject, release
from emu_gen.checkpoint import memory
from emu_gen.engine.methods.window import WINDOWS
from emu_gen.errors import EmuError
from emu_gen.model.linear import check_scheme
from emu_gen.model.parallel import check_ranks
from emu_gen.options import ModelOptions
from emu_gen.parallel.runner import ParallelRunner
from emu_gen.sizes import Grid
from vq_decoder.memory import is_out_of_memory

log = logging.getLogger("emu_gen")

_ONE_CARD = {
    "start": "Start and memory",
    "baseline": "Baseline",
    "quality": "Quality under quantisation",
}


def describe(subject: Subject) -> dict[str, Any]:
    device = subject.placement.device
    if subject.placement.on_gpu:
        name = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo")
        listed = info.read_text().partition("model name")[2] if info.exists() else ""
        name = listed.partition("\n")[0].strip("\t :") or platform.machine()
        name += f", {torch.get_num_threads()} threads"
    model = subject.checkpoint.name if subject.checkpoint else f"random, {subject.shape} shape"
    return {"emu-gen": __version__, "torch": torch.__version__, "device": name, "weights": model}


def run(subject: Subject, sections: Collection[str], grid: Grid, context: int) -> Iterator[Row]:
    check_scheme(subject.placement.quantize, subject.placement.device)
    check_ranks(subject.config, subject.placement.ranks, subject.placement.quantize)
    if subject.placement.ranks > 1:
        for name in (name for name in _ONE_CARD if name in sections):
            yield Row("all", None, "needs one card", section=_ONE_CARD[name])
        sections = set(sections) - set(_ONE_CARD)
    precisions = _precisions(subject)
    fitting = [one for one in precisions if _fits(one)]
    if "start" in sections and fitting:
        on_gpu = subject.placement.on_gpu
        edited = PICTURE if on_gpu and subject.config.max_positions > 3 * PICTURE.codes else grid
        yield from _section("Start and memory", start.rows(fitting[0], edited))
        if on_gpu and subject.shape == "full":
            small_card = subject.but(quantize="int4", kv_cache="int8", offload=True)
            yield from _section("Start and memory", start.rows(small_card, PICTURE, tight=True))
    if {"baseline", "passes"} & set(sections):
        context = min(context, subject.config.max_positions - WINDOWS[-1])
        speed = Speed(subject.placement.device, grid, context)
        yield Row("memory bandwidth", speed.bandwidth / 1e9, "GB/s", section="Machine")
        if "baseline" in sections:
            plain = subject.but(quantize=None, kv_cache=None, offload=False)
            rows = speed.baseline(plain) if _fits(plain) else [Row("all", None, "does not fit")]
            if plain.placement.quantize:
                rows = [Row("all", None, "needs the released weights")]
            yield from _section(f"Baseline: transformers' Qwen3, {plain.label}", rows)
        for one in precisions if "passes" in sections else ():
            fits = one in fitting
            rows = (
                _passes(speed, one, one is fitting[0])
                if fits
                else [Row("all", None, "does not fit")]
            )
            yield from _section(f"Passes, {one.label}", rows)
    if "windows" in sections:
        options = _trained(subject)
        where = ", on the demo, whose flat pictures flatter it" * (options.model == "demo")
        yield from _section(f"Guesses that hold{where}", guessing.rows(options))
    if "vq" in sections:
        yield from _section("VQ network", vq_rows(subject))
    if "quality" in sections:
        yield from _section("Quality under quantisation", quality_rows(_trained(subject)))


def _trained(subject: Subject) -> ModelOptions:
    """For what random weights say nothing of, the demo stands in, and the rows say so."""
    return (
        ModelOptions(model="demo", device=subject.options.device)
        if subject.shape
        else subject.options
    )


def _precisions(subject: Subject) -> list[Subject]:
    """The one asked for, or on random weights, all that the device has arithmetic for."""
    if subject.checkpoint or subject.options.quantize:
        return [subject]
    schemes = runnable_schemes(subject.placement.device)
    on_gpu = subject.placement.on_gpu
    return [subject] + [subject.but(quantize=one) for one in schemes if on_gpu or one != "fp8"]


def _fits(subject: Subject) -> bool:
    release()
    need = memory.estimate(subject.config, subject.vq_config, subject.placement, DEMAND)
    return need.total <= subject.room()


def _section(title: str, rows: Iterable[Row]) -> Iterator[Row]:
    """A section that fails says so in its place, and the others still run."""
    log.info("Measuring: %s", title)
    try:
        for row in rows:
            yield replace(row, section=title)
    except (EmuError, RuntimeError, MemoryError) as error:
        if not isinstance(error, EmuError) and not is_out_of_memory(error):
            raise
        cause = str(error) if isinstance(error, EmuError) else "out of memory"
        yield Row("the rest", None, cause, kind="failed", section=title)
    release()


def _passes(speed: Speed, subject: Subject, thorough: bool) -> Iterator[Row]:
    runner = subject.runner()
    with closing(runner) if isinstance(runner, ParallelRunner) else nullcontext():
        yield from speed.ours(subject, runner, thorough)
