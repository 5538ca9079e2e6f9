"""Pictures as tokens alone, for those who need no pixels."""

import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from emu_gen.engine.job import Job
from emu_gen.pipeline.pipeline import Pipeline
from emu_gen.request import Request
from emu_gen.sizes import Grid
from emu_gen.stream.prompt import Prompt

log = logging.getLogger("emu_gen")


class Undecoded(NamedTuple):
    prompt: Prompt  # with the references
    tokens: list[int]
    grid: Grid  # of the last picture


def sample_tokens(
    pipeline: Pipeline, requests: Iterable[Request]
) -> Iterator[tuple[int, Undecoded]]:
    """Each request's index and its answer, as they are finished. The pipeline must be idle."""
    for index, job in step_jobs(pipeline, requests):
        if job.done:
            yield index, Undecoded(job.spec.prompt, job.answer.tokens, job.answer.grammar.grid)


def step_jobs(pipeline: Pipeline, requests: Iterable[Request]) -> Iterator[tuple[int, Job]]:
    """A request's index and its job, after every pass that moves the job on."""
    engine, queue, said = pipeline.engine, enumerate(requests), set[str]()
    running: dict[Job, int] = {}
    while True:
        for index, request in islice(queue, pipeline.batch_size - len(running)):
            plan = pipeline.plan(request)
            for note in (note for note in plan.notes if note not in said):
                log.warning(note)
            said.update(plan.notes)
            spec = plan.spec([pipeline.codec.encode(one) for one in plan.references])
            running[engine.submit(spec)] = index
        if not running:
            return
        for job in engine.step():
            if job.error is not None:
                raise job.error
            yield running.pop(job) if job.done else running[job], job
