"""Will a request fit? If not, which options would make it?

`estimate` and `usual_demand` are public under this module's name.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from emu_gen.checkpoint import layout
from emu_gen.checkpoint.choices import SPARE
from emu_gen.checkpoint.fitting import TEXT_TOKENS, Fitter, MemoryVerdict, usual_demand
from emu_gen.checkpoint.footprint import Demand, estimate, idle_vq_bytes, library_bytes, start_bytes
from emu_gen.checkpoint.merging import attached_weights
from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.checkpoint.refusal import refusal
from emu_gen.checkpoint.remedies import as_options
from emu_gen.checkpoint.source import size_text
from emu_gen.errors import DoesNotFitError
from emu_gen.families.catalog import default_model, known_model
from emu_gen.messages import Message, Option
from emu_gen.model.cache import STEP, slot_bytes
from emu_gen.model.drivers import spills_to_host
from emu_gen.model.parallel import shard_config
from emu_gen.model.placement import Placement, place
from emu_gen.options import ModelOptions
from vq_decoder.memory import free_bytes

log = logging.getLogger("emu_gen")


def available(device: torch.device) -> int:
    """What is free now, plus what the process took to start, since an estimate counts that too."""
    return max(free_bytes(device), 0) + start_bytes(device)


def share(placement: Placement) -> int:
    """The bytes that one rank can use."""
    return available(placement.device) // placement.sharers


def cap(device: torch.device) -> Callable[[], None]:
    """Makes torch run out of memory where the driver would go on many times more slowly.

    Only that error makes us shrink the cache or work in strips. A cap that the program has set
    itself is left alone. Returns the function that lifts ours, for a host such as ComfyUI.
    """
    if not spills_to_host(device) or torch.cuda.get_per_process_memory_fraction(device) < 1:
        return lambda: None
    free, total = torch.cuda.mem_get_info(device)
    room = torch.cuda.memory_reserved(device) + max(free - library_bytes(device), 0)
    torch.cuda.set_per_process_memory_fraction(min(room / total, 1.0), device)
    return partial(torch.cuda.set_per_process_memory_fraction, 1.0, device)


def fitter_for(checkpoint: Checkpoint) -> Fitter:
    c = checkpoint
    beside = attached_weights(c.adapters, layout.recipes(c.config)) if c.scheme else 0
    family = replace(c.family, tasks={task: c.defaults(task) for task in c.family.tasks})
    return Fitter(c.name, family, c.config, c.vq_config, c.scheme, beside)


def judge(
    checkpoint: Checkpoint, placement: Placement, demand: Demand, options: ModelOptions
) -> MemoryVerdict:
    """The estimate against the free memory. Raises only for a scheme that the device cannot run."""
    room = share(placement)
    return fitter_for(checkpoint).judge(placement, demand, room, options.offload is None)


def fit(
    checkpoint: Checkpoint, placement: Placement, demand: Demand, options: ModelOptions
) -> Placement:
    """The placement to load with. Raises DoesNotFitError, naming the options that would fit."""
    verdict = judge(checkpoint, placement, demand, options)
    if not verdict.fits:
        raise refusal(fitter_for(checkpoint), verdict, options)
    if verdict.placement.offload and not placement.offload:
        log.warning("To fit the card, the embedding table and the idle VQ wait in host memory.")
    return verdict.placement


def refuse_early(options: ModelOptions, task: str) -> None:
    """Refuses a released model that no request fits with these options. Needs no network."""
    if (known := known_model(options.model or default_model(task))) is None:
        return
    fitter, placement = Fitter.of_known(known), place(options)
    room, may_offload = share(placement), options.offload is None
    if not fitter.judge(placement, Demand(0, 1, 1, None), room, may_offload).fits:
        verdict = fitter.judge(placement, fitter.usual(task, placement), room, may_offload)
        raise refusal(fitter, verdict, options, is_usual=True)


def cache_limit(checkpoint: Checkpoint, placement: Placement, demand: Demand) -> int:
    """The slots that the cache may grow to. Call it with both networks loaded, and no cache yet."""
    config, vq_config = checkpoint.config, checkpoint.vq_config
    need = estimate(config, vq_config, placement, demand, low_memory=True)
    free = share(placement) - need.workspace - SPARE
    # While the cache grows, one layer of it exists twice.
    slot: float = slot_bytes(shard_config(config, placement.ranks), placement)
    slot += slot / config.all_layers
    slots = int((free - need.vq + idle_vq_bytes(vq_config, placement)) / slot)
    least = demand.cache_tokens + 1  # what `fit` accepted, and the scratch slot
    # On a tight card, the cache for a usual picture or edit may also take half of the spare memory
    # and the memory that the VQ network works in. It is released when that network needs to run.
    # Otherwise a prompt longer than the one that the pipeline was loaded for would be refused.
    most = int((free + SPARE / 2) / slot)
    for task in ("t2i", "x2i"):
        if placement.kind.own_memory and task in checkpoint.family.tasks:
            usual = usual_demand(task, True, vq_config.stride, checkpoint.family).cache_tokens
            if most > usual - TEXT_TOKENS:
                least = max(least, min(usual, most))
    return max(slots - slots % STEP, least)


def lowered_cache_limit(
    checkpoint: Checkpoint, placement: Placement, demand: Demand, room: int, limit: int, more: int
) -> int:
    """What is left of a loaded model's `limit` once adapters take `more` bytes.

    `demand` includes them, and `room` is what was free before loading. Raises unless they fit.
    """
    least = min(limit, demand.cache_tokens + TEXT_TOKENS)  # Later prompts may be longer.
    demand = demand._replace(cache_tokens=least - 1)
    if not fitter_for(checkpoint).judge(placement, demand, room, may_offload=False).fits:
        raise DoesNotFitError(
            f"switching to these adapters needs {size_text(more)}, and less is spare. Given as ",
            *(Option("lora"), " they are merged while the model loads, and need none."),
        )
    slot = slot_bytes(shard_config(checkpoint.config, placement.ranks), placement)
    return max(limit - math.ceil(more / slot), least)


def advice(checkpoint: Checkpoint, placement: Placement) -> Message:
    """What to try when memory has run out although the estimate fitted."""
    fitter = fitter_for(checkpoint)
    steps = fitter.savings(placement, may_offload=False) + fitter.other_schemes(placement)
    smaller = Message("a smaller ", Option("size"), " or ", Option("batch_size"))
    listed = Message.joined(", ", [*map(as_options, steps), smaller])
    others = "the card" if placement.kind.own_memory else "the machine's memory"
    return Message("Try ", listed, f", or close other programs that use {others}.")
