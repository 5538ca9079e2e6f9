"""Going on from an adapter: what the new run takes from it, and what it cannot take."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from emu_gen.checkpoint.adapter import Adapter
from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.checkpoint.source import some
from emu_gen.errors import OptionError
from emu_gen.training import batches
from emu_gen.training.network import PROJECTIONS, Target
from emu_gen.training.options import DistillOptions, Hyperparameters, TrainOptions
from emu_gen.training.origin import read_origin

log = logging.getLogger("emu_gen")

Options = TypeVar("Options", bound=TrainOptions)


def adopt(options: Options, checkpoint: Checkpoint) -> Options:
    """The options, with the rank and the lag of the adapter that the run starts from, if any."""
    if not checkpoint.adapters:
        return options
    adapter, *others = checkpoint.adapters
    where = adapter.source.where()
    if others:
        raise OptionError("lora", "training goes on from one adapter. Give only that one.")
    if options.full:
        raise OptionError("lora", "only an adapter can go on from an adapter. Leave out --full.")
    if adapter.scale == 0:
        raise OptionError("lora", f"at scale 0 nothing is left of {where}. Leave the option out.")
    beyond = [name for name in targets_of(adapter) if not name.endswith(PROJECTIONS)]
    if beyond := beyond + [name.removesuffix(".weight") for name in adapter.replacements]:
        raise OptionError(
            "lora",
            f"{where} also changes {some(beyond)}, and only LoRA on the layers' projections can "
            "be trained here. Go on with the tool that made it.",
        )
    rank = max(target.rank for target in targets_of(adapter).values())
    if options.rank not in (None, rank):
        raise OptionError("rank", f"{where} has rank {rank}, and keeps it. Leave the option out.")
    both = "Leave it out, and give both adapters when you generate."
    if not isinstance(options, DistillOptions):
        if adapter.lag:
            raise OptionError(
                "lora",
                f"{where} was distilled for lag {adapter.lag}, which training in raster order "
                f"would undo. {both} `emu-gen distill` can go on from it.",
            )
        return replace(options, rank=rank)
    if not adapter.lag:
        cause = f"{where} was not distilled, and would be taught to draw as the base does"
        raise OptionError("lora", f"{cause}. {both}")
    if options.lag not in (None, adapter.lag):
        log.warning("%s is for lag %d, and the result for lag %d.", where, adapter.lag, options.lag)
    return replace(options, rank=rank, lag=options.lag or adapter.lag)


def targets_of(adapter: Adapter) -> dict[str, Target]:
    return {
        name.removesuffix(".weight"): Target(one.a.shape[0], one.scaling * one.a.shape[0])
        for name, one in adapter.updates.items()
    }


def first_weights(adapter: Adapter) -> dict[str, Tensor]:
    """By the network's names. The scale goes into B, so the result is to be used at scale 1."""
    weights = {}
    for name, update in adapter.updates.items():
        module = name.removesuffix(".weight")
        a, b = (adapter.tensor(one).to(torch.float32, copy=True) for one in (update.a, update.b))
        weights[f"{module}.lora_A.default.weight"] = a
        weights[f"{module}.lora_B.default.weight"] = b * adapter.scale
    return weights


class Split(NamedTuple):
    training: list[int]  # the examples' indices
    held_out: list[int]
    keys: list[str]  # of all the examples. They do not depend on a file's name or its caption

    @property
    def digest(self) -> str:
        return hashlib.sha256(" ".join(sorted(self.keys)).encode()).hexdigest()[:16]


def split(
    digests: Sequence[str], checkpoint: Checkpoint, options: TrainOptions, h: Hyperparameters
) -> Split:
    """`digests` are of each example's pictures. An adapter has learnt from all that its own run
    did not hold out, so only those can measure it."""
    seen, keys = Counter[str](), []
    for digest in digests:  # a picture may be in several examples
        seen[digest] += 1
        keys.append(f"{digest[:16]}-{seen[digest]}")
    fresh = Split(*batches.split(len(keys), h.held_out, h.seed), keys)
    if not checkpoint.adapters:
        return fresh
    where = (source := checkpoint.adapters[0].source).where()
    if (origin := read_origin(source)) is None:
        log.warning(
            "%s does not record what its run held out. If `emu-gen` trained it on these examples, "
            "the same --seed and --held-out choose the same ones.",
            where,
        )
        return fresh
    unseen = [index for index, key in enumerate(keys) if key in origin.held_out]
    if not unseen and origin.examples != fresh.digest:
        return fresh
    if (count := len(unseen) if options.held_out is None else options.held_out) > len(unseen):
        raise OptionError(
            "held_out",
            f"the run of {where} held out {len(unseen)} of these examples, and learnt from "
            "others. Give no more than that, or leave the option out.",
        )
    if count == len(keys):
        raise OptionError("held_out", f"the run of {where} held out all of these. Give fewer.")
    return Split(sorted({*range(len(keys))} - {*unseen[:count]}), unseen[:count], keys)
