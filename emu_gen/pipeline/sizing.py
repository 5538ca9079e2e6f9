"""What some requests will ask of the machine, worked out before any weight is read."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch

from emu_gen.checkpoint import memory
from emu_gen.checkpoint.adapter_set import NO_ADAPTERS, AdapterSet, read_adapter_set
from emu_gen.checkpoint.fitting import MemoryVerdict
from emu_gen.checkpoint.preflight import Checkpoint, inspect
from emu_gen.checkpoint.switching import added_weights, rank_of
from emu_gen.engine.cost import pass_weights
from emu_gen.engine.engine import prefill_chunk
from emu_gen.engine.methods.wavefront import widest_wave
from emu_gen.engine.methods.window import WINDOWS
from emu_gen.errors import InputError
from emu_gen.families.catalog import check_task, default_model, known_model, rarest_task
from emu_gen.io import torchrun
from emu_gen.messages import Option
from emu_gen.model.config import ModelConfig
from emu_gen.model.kernels.toolchain import toolchain_warning
from emu_gen.model.parallel import check_ranks
from emu_gen.model.placement import Placement, place
from emu_gen.options import BATCH_SIZE, Lora, ModelOptions
from emu_gen.pipeline.plan import Outline, lag_in, make_plan, usual_outline
from emu_gen.pipeline.references import read_inputs
from emu_gen.request import Request
from emu_gen.sizes import Grid, grid_for_ratio

log = logging.getLogger("emu_gen")

WORTH_COMPILING = 100_000_000  # weights. A smaller model is done before the compiler would be


@dataclass(frozen=True)
class UnloadedModel:
    options: ModelOptions
    checkpoint: Checkpoint
    placement: Placement  # as the options have it, before `memory.fit`

    def read_switchable(self, adapter: Lora, given_as: Option) -> AdapterSet:
        """Its errors name the option `given_as` in place of `lora`."""
        try:
            return read_adapter_set([adapter], self.checkpoint, self.options)
        except InputError as error:
            parts = (given_as if one == Option("lora") else one for one in error.message.parts)
            raise InputError(*parts) from None


@dataclass(frozen=True)
class Sizing:
    model: UnloadedModel
    demand: memory.Demand  # the least that lets each request run alone
    slots: int  # the cache that would let the first batch run together
    jobs: int  # in that batch
    wave: int = 0  # the widest of any request that has a lag
    adapters: AdapterSet = NO_ADAPTERS  # of the sets that will be switched to, the widest

    def judge(self) -> MemoryVerdict:
        model = self.model
        return memory.judge(model.checkpoint, model.placement, self.demand, model.options)


def find_model(
    options: ModelOptions, first: Request | None = None, refuse: bool = True, task: str = "t2i"
) -> UnloadedModel:
    """Raises for every fault that shows without the weights, the cheapest to find first.

    The task of the `first` request, or else `task`, chooses the default model. With `refuse`, a
    released model that cannot fit is refused without asking the hub.
    """
    if first:
        task = first.task
        read_inputs(first)
    placement = place(options)
    if placement.kind.triton and (warning := toolchain_warning()):
        log.warning(warning)
    if refuse and (known := known_model(options.model or default_model(task))):
        check_task(known.name, known.family, task)
        _check_ranks(known.config, placement, None)
        memory.refuse_early(options, task)
    checkpoint = inspect(options, task)
    _check_ranks(checkpoint.config, placement, checkpoint.scheme)
    small = pass_weights(checkpoint.config) < WORTH_COMPILING
    if small and options.compile is None and not options.max_autotune:
        placement = replace(placement, compile=False)
    return UnloadedModel(options, checkpoint, placement)


def _check_ranks(config: ModelConfig, placement: Placement, stored: str | None) -> None:
    cards = None
    if placement.kind.cuda_api and torchrun.launch() is None:
        cards = torch.cuda.device_count() - placement.device.index
    check_ranks(config, placement.ranks, stored or placement.quantize, cards)


def check_runs_on(ranks: int, request: Request) -> None:
    if ranks > 1:  # Each rank holds only a part of the scores.
        request.check_leaves_process("on several ranks")


def size_up(
    options: ModelOptions, requests: Sequence[Request], refuse: bool = True, adapters: Any = ()
) -> Sizing:
    """With no requests, it sizes for one usual picture. `adapters` are switchable ones."""
    for request in requests:
        check_runs_on(options.tensor_parallel or 1, request)
    model = find_model(options, requests[0] if requests else None, refuse)
    switched = read_adapter_set(adapters, model.checkpoint, options)
    checkpoint = switched.on(model.checkpoint)
    outlines = outlines_of(requests, checkpoint) or [usual_outline(checkpoint)]
    return size_for(model, outlines, [switched])


def outlines_of(requests: Sequence[Request], checkpoint: Checkpoint) -> list[Outline]:
    """Neighbours that differ only in their seeds are planned once."""
    outlines: list[Outline] = []
    for request, alike in groupby(requests, lambda request: replace(request, seed=None)):
        outlines += [make_plan(request, checkpoint).outline] * len(list(alike))
    return outlines


def size_for(
    model: UnloadedModel, outlines: Sequence[Outline], sets: Sequence[AdapterSet] = ()
) -> Sizing:
    """`sets` are the switchable adapters that will be used. Loading makes room for them."""
    config, stride = model.checkpoint.config, model.checkpoint.vq_config.stride
    batch_size = model.options.batch_size or BATCH_SIZE
    least = slots = prompt = window = wave = 0
    decoded = [Grid(1, 1)]
    encoded: list[Grid] = []
    for index, (lengths, options, to_encode) in enumerate(outlines):
        rules = lengths.rules
        least = max(least, sum(lengths.slots(rules.fewest_tokens)))
        prompt = max(prompt, sum(lengths.prompts))
        if model.checkpoint.family.diagonal:  # the longest diagonal
            window = max(window, min(rules.largest_grid))
        else:
            window = max(window, WINDOWS[-1] if options["window"] == "auto" else options["window"])
        if rules.max_images != 0 and (lag := lag_in(options)):
            wave = max(wave, widest_wave(rules.largest_grid, lag))
            window = max(window, wave)
            if rules.max_images != 1:  # Each finished picture is fed again, as a prompt is.
                prompt = max(prompt, len(lengths.prompts) * rules.largest_grid.tokens)
        if index < batch_size:
            slots += sum(lengths.slots(lengths.room(config.max_positions)))
        if rules.max_images != 0:  # A model that chooses the shape stays near the task's area.
            decoded.append(rules.grid or grid_for_ratio(1, options["area"], stride))
        encoded += to_encode
    demand = memory.Demand(
        cache_tokens=least + 1,
        pass_rows=max(min(prompt, prefill_chunk(model.placement)), 2 * window),
        sampled_rows=window,
        decode_grid=max(decoded, key=lambda grid: grid.codes),
        encode_grid=max(encoded, key=lambda grid: grid.codes, default=None),
        adapter_weights=max((added_weights(one, model.placement) for one in sets), default=0),
        task=rarest_task(outline.options["task"] for outline in outlines),
    )
    widest = max(sets, key=rank_of, default=NO_ADAPTERS)
    return Sizing(model, demand, slots, min(len(outlines), batch_size), wave, widest)
