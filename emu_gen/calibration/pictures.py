"""The pictures to calibrate on. The engine samples them with plain int4, which fits the device."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor

from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.engine.job import Job
from emu_gen.engine.packing import Packed, pack
from emu_gen.engine.work import Feed, Samples
from emu_gen.io.progress import ProgressBar
from emu_gen.pipeline import Pipeline
from emu_gen.pipeline.plan import Plan, make_plan
from emu_gen.pipeline.sizing import Sizing
from emu_gen.pipeline.undecoded import step_jobs
from emu_gen.request import Request
from emu_gen.sizes import grid_for_ratio
from emu_gen.stream.parser import ImageSegment
from emu_gen.stream.vocabulary import Vocabulary

# By default, 16 pictures of 1024×1024. With both branches they give the widest matrix of the 34B
# model five rows for each of its inputs.
TOKENS, MOST_PICTURES = 2**16, 128
_WINDOW = 128  # rows of a branch that attend together when a finished picture is fed again


class Sampled(NamedTuple):
    """A finished picture as one pass, which feeds all that both branches were fed."""

    packed: Packed
    ends: Tensor  # [branches, codes], and
    reads: Tensor  # [codes, n]: where `read_out` finds the states that each code was sampled from
    guidance: float


def choose_requests(
    prompts: Sequence[Request], checkpoint: Checkpoint, count: int | None
) -> tuple[list[Request], list[Request]]:
    """`count` pictures to calibrate on, and a quarter as many to measure on.

    Too few prompts are used again. Every picture gets a seed of its own, so none repeats.
    """
    requests = (replace(request, seed=seed) for seed, request in enumerate(cycle(prompts)))
    chosen, tokens = list(islice(requests, count or 0)), 0
    while count is None and len(chosen) < MOST_PICTURES and tokens < TOKENS:
        chosen.append(next(requests))
        tokens += _tokens(make_plan(chosen[-1], checkpoint))
    return chosen, list(islice(requests, max(1, len(chosen) // 4)))


def _tokens(plan: Plan) -> int:
    """The picture's. A model that chooses the shape stays near the area."""
    assert plan.request.area is not None
    stride = plan.checkpoint.vq_config.stride
    return (plan.rules.grid or grid_for_ratio(1, plan.request.area, stride)).tokens


def count_rows(plans: Sequence[Plan]) -> int:
    """The tokens of both branches, but for any text that comes before a picture."""
    return sum(prompt + _tokens(plan) for plan in plans for prompt in plan.lengths.prompts)


def sample(sizing: Sizing, requests: Sequence[Request]) -> list[Sampled]:
    """The model has left the device when this returns."""
    checkpoint = sizing.model.checkpoint
    lengths = [_tokens(make_plan(request, checkpoint)) for request in requests]
    done, sampled = [0] * len(requests), {}
    with (
        Pipeline(sizing, suggests_calibrating=False) as pipeline,
        ProgressBar(desc="Sampling", total=sum(lengths), unit=" tokens", leave=False) as progress,
    ):
        for index, job in step_jobs(pipeline, requests):
            earlier, done[index] = done[index], min(len(job.answer.tokens), lengths[index])
            progress.update(done[index] - earlier)
            if job.done:
                sampled[index] = _as_one_pass(job, checkpoint.vocabulary)
    return [sampled[index] for index in range(len(requests))]


def _as_one_pass(finished: Job, vocabulary: Vocabulary) -> Sampled:
    """Goes through the job again with no model, and joins the feeds of all its passes.

    So the decoding method itself says what each token sees. The picture is the guess at itself,
    which makes every window hold, and so no token is fed twice.
    """
    tokens, first_code = finished.answer.tokens, vocabulary.first_code
    codes = tuple(token - first_code for token in tokens if token >= first_code)
    picture = ImageSegment(finished.answer.grammar.grid, codes)
    spec = replace(finished.spec, reference=picture, fills=("reference",), window=_WINDOW)
    job = Job(spec, vocabulary, finished.room, type(finished.method), finished.method.cost)
    start = 0
    for branch, prompt in zip(job.branches, spec.prompts, strict=True):
        branch.slots = range(start, start := start + len(prompt) + len(tokens))
    feeds: list[Feed] = []
    reads: list[tuple[int, ...]] = []
    ends, rows = [], 0
    while not job.done:
        work = job.next_work(1)
        assert work.draw is not None
        _, *edges = accumulate((len(feed.tokens) for feed in work.feeds), initial=rows)
        feeds += work.feeds
        rows = edges[-1]
        drawn = [tokens[position] for position in work.draw.positions]
        if drawn[0] >= first_code:
            drawn = [token - first_code for token in drawn]
            ends += [edges] * len(drawn)
            reads += work.draw.reads
        job.accept(work, Samples(drawn, [0.0] * len(drawn)))
    return Sampled(pack(feeds), torch.tensor(ends).T, torch.tensor(reads), spec.guidance)
