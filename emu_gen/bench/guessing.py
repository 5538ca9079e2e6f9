"""How many guesses hold. Only trained weights can say, so this runs on a checkpoint."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from emu_gen.bench.report import Row
from emu_gen.engine.job import Job
from emu_gen.engine.methods.window import FILLS
from emu_gen.engine.spec import JobSpec
from emu_gen.options import ModelOptions
from emu_gen.pipeline import Pipeline
from emu_gen.pipeline.plan import make_plan
from emu_gen.request import Encoded, Request
from emu_gen.stream.parser import ImageSegment, parse

_PROMPT = "A red fox asleep in the snow, photographed at dawn"
_EDIT = "Make it a watercolour"
_SMALL = 256  # codes a picture. Larger ones take long enough to be run once, and in one way
_SEEDS = 8


def _run(pipeline: Pipeline, spec: JobSpec) -> Job:
    job = pipeline.engine.submit(spec)
    while pipeline.engine.busy:
        pipeline.engine.step()
    if job.error is not None:
        raise job.error
    return job


def _spec(pipeline: Pipeline, request: Request, image: ImageSegment | None = None) -> JobSpec:
    return make_plan(request, pipeline.checkpoint).spec([image] if image else [])


def _codes_a_pass(pipeline: Pipeline, specs: Sequence[JobSpec], **changes: object) -> float:
    jobs = [_run(pipeline, replace(spec, **changes)) for spec in specs]  # type: ignore[arg-type]
    return sum(job.answer.grammar.grid.codes for job in jobs) / sum(j.usage.passes for j in jobs)


def rows(options: ModelOptions) -> Iterator[Row]:
    pipeline = Pipeline.load(options)
    examples = pipeline.checkpoint.settings.examples
    prompts = examples.get("t2i") or [_PROMPT]
    requests = [
        Request(prompts[seed % len(prompts)], seed=seed, max_text_tokens=0)
        for seed in range(_SEEDS)
    ]
    drawings = [_spec(pipeline, request) for request in requests]
    grid = drawings[0].rules.largest_grid
    first = _run(pipeline, drawings[0])
    if grid.codes > _SMALL:
        yield Row(f"a {grid} picture at --window auto", sum(first.usage.seconds.values()), "s")
        yield Row("codes a pass in it", grid.codes / first.usage.passes, "")
        edits = [_edit_of(pipeline, first, (examples.get("x2i") or [_EDIT])[0])]
        yield Row("codes a pass in an edit of it", _codes_a_pass(pipeline, edits), "")
        return
    is_demo = pipeline.checkpoint.name == "demo"
    for window in (8, 32, 64):
        codes = _codes_a_pass(pipeline, drawings, window=window)
        target = ("≥", 3.0) if is_demo and window == 32 else None
        yield Row(f"codes a pass at window {window}", codes, "", target)
    instructions = examples.get("x2i") or [_EDIT]
    edits = [
        _edit_of(pipeline, _run(pipeline, spec), instructions[index % len(instructions)])
        for index, spec in enumerate(drawings)
    ]
    for task, specs in (("drawing", drawings), ("editing", edits)):
        for fills in [(fill,) for fill in FILLS if specs is edits or fill != "reference"] + [FILLS]:
            name = f"{task}, window 32, filled from {fills[0] if len(fills) == 1 else 'the best'}"
            yield Row(name, _codes_a_pass(pipeline, specs, window=32, fills=fills), "a pass")
    ratios = [_auto_against_serial(pipeline, spec) for spec in drawings]
    yield Row("time at --window auto against serial", statistics.median(ratios), "×", ("≤", 1.05))


def _edit_of(pipeline: Pipeline, job: Job, instruction: str) -> JobSpec:
    image = parse(job.answer.tokens, pipeline.checkpoint.vocabulary)[-1]
    assert isinstance(image, ImageSegment)
    reference = Encoded(image.grid, image.codes, "")
    request = Request(instruction, images=(reference,), seed=job.spec.seed, max_text_tokens=0)
    return _spec(pipeline, request, image)


def _auto_against_serial(pipeline: Pipeline, spec: JobSpec) -> float:
    auto, serial = (_run(pipeline, replace(spec, window=window)) for window in (None, 1))
    return auto.usage.seconds["sample"] / serial.usage.seconds["sample"]
