"""How many guesses hold. Only trained weights can say, so this runs on a checkpoint."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from emu_gen.bench.report import Figure
from emu_gen.engine.job import Job
from emu_gen.engine.methods.window import FILLS
from emu_gen.engine.spec import JobSpec
from emu_gen.options import ModelOptions
from emu_gen.pipeline import Pipeline
from emu_gen.pipeline.plan import make_plan
from emu_gen.request import Encoded, Request
from emu_gen.stream.parser import ImageSegment, parse

_EXAMPLES = {
    "t2i": "A red fox asleep in the snow, photographed at dawn",
    "x2i": "Make it a watercolour",
}
_SMALL = 256  # codes a picture. Larger ones take long enough to be run once, and in one way
_SEEDS = 8


def figures(options: ModelOptions) -> Iterator[Figure]:
    pipeline = Pipeline.load(options)
    drawings = [_spec(pipeline, seed) for seed in range(_SEEDS)]
    if (grid := drawings[0].rules.largest_grid).codes > _SMALL:
        job = _run(pipeline, drawings[0])
        seconds, codes = sum(job.usage.seconds.values()), grid.codes / job.usage.passes
        yield Figure("auto.picture", f"a {grid} picture at --window auto", seconds, "s")
        yield Figure("codes_a_pass.auto", "codes a pass at --window auto", codes)
        codes = _codes_a_pass(pipeline, [_spec(pipeline, 0, edited=job)])
        yield Figure("codes_a_pass.auto.editing", "codes a pass at --window auto, editing", codes)
        return
    for window in (None, 8, 32, 64):
        name, codes = window or "auto", _codes_a_pass(pipeline, drawings, window=window)
        yield Figure(f"codes_a_pass.{name}", f"codes a pass at --window {name}", codes)
    edits = [_spec(pipeline, spec.seed, edited=_run(pipeline, spec)) for spec in drawings]
    ways: dict[str, Sequence[str]] = {fill: (fill,) for fill in FILLS} | {"best": FILLS}
    for task, specs in (("drawing", drawings), ("editing", edits)):
        for way, fills in ways.items():
            if (task, way) != ("drawing", "reference"):
                codes = _codes_a_pass(pipeline, specs, window=32, fills=fills)
                label = f"codes a pass at --window 32, {task}, with guesses from: {way}"
                yield Figure(f"codes_a_pass.32.{task}.{way}", label, codes)
    ratio = statistics.median(_auto_against_serial(pipeline, spec) for spec in drawings)
    yield Figure("auto.against_serial", "time at --window auto against serial", ratio, "×")


def _spec(pipeline: Pipeline, seed: int, edited: Job | None = None) -> JobSpec:
    """A drawing, or an edit of a job's picture, with one of the model's own example prompts."""
    checkpoint, task = pipeline.checkpoint, "x2i" if edited else "t2i"
    prompts = checkpoint.settings.examples.get(task) or [_EXAMPLES[task]]
    segments = parse(edited.answer.tokens, checkpoint.vocabulary) if edited else []
    images = [segment for segment in segments if isinstance(segment, ImageSegment)]
    references = tuple(Encoded(image.grid, image.codes, "") for image in images)
    request = Request(prompts[seed % len(prompts)], images=references, seed=seed, max_text_tokens=0)
    return make_plan(request, checkpoint).spec(images)


def _run(pipeline: Pipeline, spec: JobSpec, **changes: Any) -> Job:
    job = pipeline.engine.submit(replace(spec, **changes))
    while pipeline.engine.busy:
        pipeline.engine.step()
    if job.error is not None:
        raise job.error
    return job


def _codes_a_pass(pipeline: Pipeline, specs: Sequence[JobSpec], **changes: Any) -> float:
    jobs = [_run(pipeline, spec, **changes) for spec in specs]
    return sum(job.answer.grammar.grid.codes for job in jobs) / sum(j.usage.passes for j in jobs)


def _auto_against_serial(pipeline: Pipeline, spec: JobSpec) -> float:
    auto, serial = (_run(pipeline, spec, window=window) for window in (None, 1))
    return auto.usage.seconds["sample"] / serial.usage.seconds["sample"]
