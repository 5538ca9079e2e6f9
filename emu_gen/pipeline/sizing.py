"""What some requests will ask of the machine, worked out before any weight is read."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby

import torch

from emu_gen.checkpoint import memory
from emu_gen.checkpoint.preflight import Checkpoint, inspect
from emu_gen.engine.cost import pass_weights
from emu_gen.engine.engine import prefill_chunk
from emu_gen.engine.methods.window import WINDOWS
from emu_gen.families.catalog import check_task, default_model, known_model
from emu_gen.io import torchrun
from emu_gen.model.config import ModelConfig
from emu_gen.model.kernels.toolchain import toolchain_warning
from emu_gen.model.parallel import check_ranks
from emu_gen.model.placement import Placement, place
from emu_gen.options import BATCH_SIZE, ModelOptions
from emu_gen.pipeline.plan import Plan, make_plan
from emu_gen.pipeline.references import Unencoded, read_inputs
from emu_gen.request import Request
from emu_gen.sizes import Grid

log = logging.getLogger("emu_gen")

WORTH_COMPILING = 100_000_000  # weights. A smaller model is done before the compiler would be
USUAL_REQUEST = Request("a picture")


@dataclass(frozen=True)
class Sizing:
    checkpoint: Checkpoint
    placement: Placement  # as the options have it, before `memory.fit`
    demand: memory.Demand  # the least that lets each request run alone
    slots: int  # the cache that would let the first batch run together
    jobs: int  # in that batch
    batch_size: int
    first_plan: Plan


def size_up(options: ModelOptions, requests: Sequence[Request], refuse: bool = True) -> Sizing:
    """Raises for every fault that shows without the weights, the cheapest to find first.

    With `refuse`, a default model that cannot fit is refused without asking the hub.
    """
    task = requests[0].task if requests else USUAL_REQUEST.task
    if requests:
        read_inputs(requests[0])
    placement = place(options)
    if placement.on_gpu and (warning := toolchain_warning()):
        log.warning("%s", warning)
    if refuse and (known := known_model(options.model or default_model(task))):
        check_task(known.name, known.family, task)
        _check_ranks(known.config, placement, None)
        memory.refuse_early(options, task)
    checkpoint = inspect(options, task)
    _check_ranks(checkpoint.config, placement, checkpoint.scheme)
    small = pass_weights(checkpoint.config) < WORTH_COMPILING
    if small and options.compile is None and not options.max_autotune:
        placement = replace(placement, compile=False)
    return size_for(checkpoint, placement, requests, options.batch_size or BATCH_SIZE)


def _check_ranks(config: ModelConfig, placement: Placement, stored: str | None) -> None:
    cards = None
    if placement.on_gpu and torchrun.launch() is None:
        cards = torch.cuda.device_count() - placement.device.index
    check_ranks(config, placement.ranks, stored or placement.quantize, cards)


def size_for(
    checkpoint: Checkpoint, placement: Placement, requests: Sequence[Request], batch_size: int
) -> Sizing:
    least = slots = prompt = window = 0
    decoded, encoded = [Grid(1, 1)], []
    plans = _plans(requests or [USUAL_REQUEST], checkpoint)
    first = next(plans)
    for index, plan in enumerate(chain([first], plans)):
        lengths, rules = plan.lengths, plan.rules
        least = max(least, sum(lengths.slots(rules.fewest_tokens)))
        prompt = max(prompt, sum(lengths.prompts))
        if checkpoint.family.diagonal:  # the longest diagonal
            window = max(window, min(rules.largest_grid))
        else:
            window = max(window, plan.window or WINDOWS[-1])
        if index < batch_size:
            slots += sum(lengths.slots(lengths.room(checkpoint.config.max_positions)))
        if rules.max_images != 0:
            decoded.append(rules.grid or _likely_grid(plan.request, checkpoint))
        encoded += [one.grid for one in plan.references if isinstance(one, Unencoded)]
    demand = memory.Demand(
        cache_tokens=least + 1,
        pass_rows=max(min(prompt, prefill_chunk(placement)), 2 * window),
        sampled_rows=window,
        decode_grid=max(decoded, key=lambda grid: grid.codes),
        encode_grid=max(encoded, key=lambda grid: grid.codes, default=None),
    )
    jobs = min(len(requests) or 1, batch_size)
    return Sizing(checkpoint, placement, demand, slots, jobs, batch_size, first)


def _plans(requests: Sequence[Request], checkpoint: Checkpoint) -> Iterator[Plan]:
    """Neighbours that differ only in their seeds, as with `-n`, are planned once."""
    for _, alike in groupby(requests, lambda request: replace(request, seed=None)):
        plan = make_plan(next(alike), checkpoint)
        yield plan
        yield from (plan.with_seed(request.seed) for request in alike)  # noqa: B031


def _likely_grid(request: Request, checkpoint: Checkpoint) -> Grid:
    """The grid to plan memory for. A model that chooses stays near the task's area."""
    side = max(1, round((request.area or 0) ** 0.5 / checkpoint.vq_config.stride))
    return Grid(side, side)
