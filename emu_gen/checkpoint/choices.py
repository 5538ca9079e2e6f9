"""Which model to run on this machine, and with which options. It needs no network.

`emu-gen use`, `emu-gen models`, the refusals and the README's table all ask `recommend`.
"""

import shutil
from collections.abc import Collection, Iterable
from functools import partial
from typing import NamedTuple

import torch

import vq_decoder
from emu_gen.checkpoint.fitting import Fitter
from emu_gen.checkpoint.footprint import Demand
from emu_gen.checkpoint.layout import count_parameters
from emu_gen.checkpoint.remedies import Remedy
from emu_gen.checkpoint.source import nearest_existing, size_text
from emu_gen.families.catalog import (
    DEFAULT_VQ,
    KnownModel,
    known_model,
    recommended_models,
)
from emu_gen.model.placement import Placement, place
from emu_gen.options import ModelOptions
from vq_decoder.memory import free_bytes, weight_bytes

SPARE = 2**29  # bytes that the cache leaves free, for other programs and for fragments
_DESKTOP = 2**30  # of a card: 0.8 GiB for a desktop, and what the driver keeps
_HOST_RUNTIME = 1100 * 2**20  # Python, torch and the compiler, beside a card


class Choice(NamedTuple):
    fitter: Fitter
    remedy: Remedy  # with a `size` where only a smaller picture fits
    is_tight: bool  # It fits now, but leaves no room for a desktop.
    download: int  # bytes that are still to be fetched
    # The bytes that are missing. Neither rules a choice out: room can be made, and memory swapped.
    disk_short: int
    host_short: int
    passed_over: tuple["Choice", ...] = ()  # those that would have come first


def recommend(
    options: ModelOptions,
    free: int,
    demand: Demand | None = None,
    fixed: Collection[str] = (),
) -> Choice | None:
    """The best model for `demand`, by default a usual picture, with `free` bytes on the device.

    `fixed` names the options that the user has settled.
    """
    models = recommended_models(demand.task if demand else "t2i")
    # Without a card, a large model takes hours where the smallest takes minutes.
    if not place(options).kind.own_memory:
        models = models[-1:]
    fixed = {*fixed, "tensor_parallel"}  # The user's other cards may have other work.
    return best(choose(Fitter.of_known(one), options, free, demand, fixed) for one in models)


def best(choices: Iterable[Choice | None]) -> Choice | None:
    """The first that fits at the full size with nothing lacking, or else the nearest to that."""
    if not (found := list(filter(None, choices))):
        return None
    flaws = [(c.is_tight, "size" in c.remedy.changes, c.disk_short + c.host_short) for c in found]
    index = flaws.index(min(flaws))
    return found[index]._replace(passed_over=tuple(found[:index]))


def choose(
    fitter: Fitter,
    options: ModelOptions,
    free: int,
    demand: Demand | None = None,
    fixed: Collection[str] = (),
) -> Choice | None:
    """What to add to `options` for one model. None where nothing makes it fit."""
    placement = place(options)
    demand = demand or fitter.usual("t2i", placement)
    search = partial(
        fitter.remedy, placement, demand, may_offload=options.offload is None, fixed=fixed
    )
    roomy = search(_room(placement, free))
    if (remedy := roomy or search(free)) is None:
        return None
    download = disk_short = host_short = 0
    if (known := known_model(fitter.name)) and known.hub_id == fitter.name:
        # A local model loads without the hub's library.
        from emu_gen.checkpoint.hub_cache import RepositoryCache

        for repository, size in repositories(known).items():
            cache = RepositoryCache(repository, None, options.cache_dir)
            download += max(0, size - cache.weight_bytes())
        disk_short = max(0, download - shutil.disk_usage(nearest_existing(cache.root)).free)
    if placement.kind.own_memory:  # The embedding table and the VQ network wait in host memory.
        config = fitter.config
        host = 2 * config.vocab_size * config.width + weight_bytes(fitter.vq_config) + _HOST_RUNTIME
        host_short = max(0, host - free_bytes(torch.device("cpu")))
    return Choice(fitter, remedy, roomy is None, download, disk_short, host_short)


def _room(placement: Placement, free: int) -> int:
    """What a choice may count on. It must still fit once a desktop is on the card."""
    if not placement.kind.own_memory:
        return free
    total = torch.cuda.get_device_properties(placement.device).total_memory
    return min(free, total - _DESKTOP) - SPARE


def repositories(model: KnownModel) -> dict[str, int]:
    """Those that it needs, each with the bytes of its weights."""
    return {
        model.hub_id: 2 * count_parameters(model.config),
        DEFAULT_VQ: weight_bytes(vq_decoder.EMU35),
    }


def download_text(size: int) -> str:
    return f"{size / 1e9:,.0f} GB" if size >= 1e9 else size_text(size)
