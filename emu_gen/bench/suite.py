"""The sections of `emu-gen bench`, in an order that holds one model at a time."""

import platform
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from emu_gen import __version__
from emu_gen.bench import guessing, lags, peers, quality, real_weights, start, vq
from emu_gen.bench.model import BenchModel, release
from emu_gen.bench.report import Figure, left_out
from emu_gen.bench.speed import PICTURE, Speed
from emu_gen.bench.targets import with_target
from emu_gen.engine.methods.window import WINDOWS
from emu_gen.errors import EmuError
from emu_gen.families.catalog import DEMO
from emu_gen.messages import as_flag
from emu_gen.model.linear import check_scheme
from emu_gen.model.parallel import check_ranks
from emu_gen.options import ModelOptions
from emu_gen.sizes import Grid
from vq_decoder.memory import is_out_of_memory

_ONE_CARD = {
    "start": "Start and memory",
    "baseline": "Baseline",
    "peers": "Beside llama.cpp",
    "quality": "Quality under quantisation",
    "lags": "Lags",
}


class Section(NamedTuple):
    title: str
    model: BenchModel  # which decides the targets
    figures: Iterable[Figure]  # measured as they are read


def describe(model: BenchModel) -> dict[str, Any]:
    device = model.placement.device
    if model.placement.kind.cuda_api:
        name = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo")
        listed = info.read_text().partition("model name")[2] if info.exists() else ""
        name = listed.partition("\n")[0].strip("\t :") or platform.processor() or platform.machine()
        name += f", {torch.get_num_threads()} threads"
    weights = model.checkpoint.name if model.checkpoint else f"random, {model.shape} shape"
    return {"emu-gen": __version__, "torch": torch.__version__, "device": name, "weights": weights}


def run(model: BenchModel, names: Collection[str], grid: Grid, context: int) -> Iterator[Figure]:
    """A section that fails says so in its place, and the others still run."""
    check_scheme(model.placement.quantize, model.placement.device)
    check_ranks(model.config, model.placement.ranks, model.placement.quantize)
    context = min(context, model.config.max_positions - WINDOWS[-1])
    for section in _sections(model, set(names), grid, context):
        yield from measure(section, grid)


def measure(section: Section, grid: Grid) -> Iterator[Figure]:
    """Its figures with their targets, where `grid` is that of the timed pictures."""
    try:
        for figure in section.figures:
            conditions = section.model.conditions | {str(grid)}
            yield replace(with_target(figure, conditions), section=section.title)
    except (EmuError, RuntimeError, MemoryError) as error:
        if not isinstance(error, EmuError) and not is_out_of_memory(error):
            raise
        cause = error.message.render(as_flag) if isinstance(error, EmuError) else "out of memory"
        label = "the rest of this section"
        yield Figure("failed", label, None, kind="failed", detail=cause, section=section.title)
    release()


def _sections(model: BenchModel, names: set[str], grid: Grid, context: int) -> Iterator[Section]:
    placement = model.placement
    if placement.ranks > 1:
        for name in (name for name in _ONE_CARD if name in names):
            yield Section(_ONE_CARD[name], model, left_out("needs one card"))
        names -= set(_ONE_CARD)
    if "start" in names:
        yield from _start(model, grid)
    if names & {"baseline", "passes"}:
        yield from _speed(model, names, Speed(placement.device, grid, context))
    if "peers" in names:
        yield from _peers(model, context)
    # Random weights say nothing of guesses, lags or quality, so the demo stands in for them.
    demo = BenchModel(ModelOptions(model=DEMO, device=model.options.device), None)
    trained = demo if model.shape else model
    if "windows" in names:
        where = ", on the demo, whose flat pictures flatter it" * (trained.options.model == DEMO)
        figures: Iterable[Figure] = guessing.figures(trained.options)
        if model.is_diagonal:
            where, figures = "", left_out("a diagonal model makes no guesses")
        yield Section(f"Guesses that hold{where}", trained, figures)
    if "lags" in names:
        figures = (
            left_out("it takes no lag") if model.is_diagonal else lags.figures(trained.options)
        )
        yield Section(f"Lags, on {trained.options.model}", trained, figures)
    if "vq" in names:
        yield Section("VQ network", model, vq_figures(model))
    if "quality" in names:
        yield Section(_ONE_CARD["quality"], trained, _quality(trained))


def _start(model: BenchModel, grid: Grid) -> Iterator[Section]:
    title, is_wide = _ONE_CARD["start"], model.placement.kind.wide
    if first := next(filter(BenchModel.fits, model.precisions()), None):
        edited = PICTURE if is_wide and model.config.max_positions > 3 * PICTURE.codes else grid
        yield Section(f"{title}, {first.label}", first, start.figures(first, edited))
        if is_wide and model.shape == "full":
            small_card = model.but(quantize="int4", kv_cache="int8", offload=True)
            title += ", as on a 24 GB card"
            yield Section(title, small_card, start.figures(small_card, PICTURE, tight=True))


def _speed(model: BenchModel, names: set[str], speed: Speed) -> Iterator[Section]:
    yield Section("Machine", model, [speed.bandwidth_figure])
    if "baseline" in names:
        plain = model.but(quantize=None, kv_cache=None, offload=False)
        figures = speed.baseline(plain) if plain.fits() else left_out("does not fit")
        if plain.placement.quantize:
            figures = left_out("needs the released weights")
        yield Section(f"Baseline: transformers' Qwen3, {plain.label}", plain, figures)
    is_first = True
    for one in model.precisions() if "passes" in names else ():
        fits = one.fits()
        figures = speed.ours(one, thorough=is_first) if fits else left_out("does not fit")
        yield Section(f"Passes, {one.label}", one, figures)
        is_first &= not fits


def _peers(model: BenchModel, context: int) -> Iterator[Section]:
    title = _ONE_CARD["peers"]
    comparable = [one for one in model.precisions() if not peers.obstacle(one)]
    if not comparable:
        yield Section(title, model, left_out(str(peers.obstacle(model))))
    for one in comparable:
        figures = peers.figures(one, context) if one.fits() else left_out("does not fit")
        yield Section(f"{title}, {one.label}", one, figures)


def vq_figures(model: BenchModel) -> Iterator[Figure]:
    source = model.checkpoint.fetch_vq() if model.checkpoint else model.vq_config
    placement = model.placement
    yield from vq.figures(source, placement.device, placement.compile and placement.kind.triton)


def _quality(model: BenchModel) -> Iterator[Figure]:
    if model.is_diagonal:
        yield Figure("kl", "KL divergence on this model", None, detail="needs a raster model")
    else:
        yield from quality.divergences(model.options)
    yield from quality.demo_scores(model.options.device)
    yield from real_weights.figures()
