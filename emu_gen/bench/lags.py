"""What each lag gains and costs on a checkpoint, so that a user can choose one."""

import statistics
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from emu_gen.bench.model import release, runnable_schemes
from emu_gen.bench.quality import PROMPTS, guided_logits, kl_divergence
from emu_gen.bench.report import Figure
from emu_gen.checkpoint.load import load_model
from emu_gen.checkpoint.preflight import Checkpoint, inspect
from emu_gen.engine.forward import Forward
from emu_gen.model.placement import Placement
from emu_gen.options import ModelOptions
from emu_gen.pipeline import Pipeline
from emu_gen.pipeline.plan import lag_in, make_plan
from emu_gen.request import Request

LAGS = (16, 8, 4, 2, 1)
_SMALL = 256  # codes a picture. Of larger ones, one is timed and few are scored
_SEEDS = 8  # for each prompt, where the pictures are small


def figures(options: ModelOptions) -> Iterator[Figure]:
    """At the model's usual size, since a lag's effect depends on the width.

    An adapter from `distill` is left out of raster order, which is what it was trained to match.
    """
    lagged = inspect(options)
    pairs = zip(options.lora or (), lagged.adapters, strict=True)
    plain = replace(options, lora=tuple(lora for lora, adapter in pairs if adapter.lag is None))
    base = inspect(plain)
    prompts = base.settings.examples.get("t2i", PROMPTS)
    plan = make_plan(Request(prompts[0]), base)
    aspect = 1 if plan.rules.grid is None else None
    grid = make_plan(Request(prompts[0], aspect=aspect), base).rules.largest_grid
    is_small, own = grid.codes <= _SMALL, lag_in(lagged.settings.defaults)
    lags = sorted((lag for lag in {*LAGS, own or 1} if lag < grid.columns), reverse=True)
    texts = enumerate(prompts * (_SEEDS if is_small else 1))
    requests = [Request(text, seed=seed, lag="off", aspect=aspect) for seed, text in texts]

    def timed(pipeline: Pipeline, lag: int | None) -> Iterator[Figure]:
        alone = requests[: len(prompts) if is_small else 1]
        results = [pipeline.generate(replace(one, lag=lag or "off")) for one in alone]
        passes = statistics.median(one.passes for one in results)
        seconds = statistics.median(one.seconds["sample"] for one in results)
        how = f"{grid} codes " + (f"at lag {lag}" if lag else "in raster order, with windows")
        yield Figure(f"passes.{lag or 'off'}", f"passes for {how}", passes)
        yield Figure(f"seconds.{lag or 'off'}", f"sampling {how}", seconds, "s")

    with Pipeline.load(plain, requests) as pipeline:
        placement = replace(pipeline.placement, compile=False)
        drawn = pipeline.generate_all(requests)
        yield from timed(pipeline, None)
    with Pipeline.load(options, [replace(requests[0], lag=lag) for lag in lags]) as pipeline:
        for lag in lags:
            yield from timed(pipeline, lag)

    def scores(checkpoint: Checkpoint, placement: Placement, *lags: int | None) -> Iterator[Tensor]:
        """[codes, codebook_size] for each lag, of the pictures that were drawn in raster order."""
        release()
        forward = Forward(load_model(checkpoint, placement), placement)
        answers = [(make_plan(one.request, base).spec([]), one.tokens) for one in drawn]
        for lag in lags:
            specs = ((replace(spec, lag=lag), tokens) for spec, tokens in answers)
            yield torch.cat([guided_logits(forward, base.vocabulary, *one) for one in specs])

    [exact] = scores(base, placement, None)
    for lag, other in zip(lags, scores(lagged, placement, *lags), strict=True):
        label = f"guided KL divergence from raster order at lag {lag}"
        yield Figure(f"kl.{lag}", label, kl_divergence(exact, other), "nats")
    for scheme in (one for one in runnable_schemes(placement.device) if one != "fp8"):
        label = f"for scale, guided KL divergence of {scheme} from unquantised weights"
        if placement.quantize:
            yield Figure(f"kl.{scheme}", label, None, detail="needs unquantised weights")
        else:
            [other] = scores(base, replace(placement, quantize=scheme), None)
            yield Figure(f"kl.{scheme}", label, kl_divergence(exact, other), "nats")
