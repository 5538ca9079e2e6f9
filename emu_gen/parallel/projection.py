"""The docs' projections: `python -m emu_gen.parallel.projection`. Nothing is measured."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from emu_gen.checkpoint.footprint import Demand, estimate
from emu_gen.engine.cost import GPU_RATES, Rates, pass_cost
from emu_gen.engine.methods.window import WINDOWS, AutoWindow
from emu_gen.model.config import EMU35
from emu_gen.model.parallel import shard_config
from emu_gen.model.placement import Placement
from emu_gen.parallel.traffic import (
    NVLINK,
    PCIE,
    USUAL_TOP_K,
    Interconnect,
    Traffic,
    exchange_cost,
    traffic,
)
from emu_gen.sizes import Grid
from vq_decoder import EMU35 as VQ

RANKS = (2, 4, 8)
PICTURE = Grid(64, 64)
CONTEXT = PICTURE.tokens // 2  # on average, over a picture


class AssumedCard(NamedTuple):
    name: str
    memory: float  # bytes free
    rates: Rates
    link: Interconnect


CARDS = (
    AssumedCard("24 GB, PCIe", 23 * 2**30, GPU_RATES[8, 9], PCIE),
    AssumedCard("48 GB, PCIe", 44 * 2**30, Rates(0.75e12, 200e12), PCIE._replace(rate=20e9)),
    AssumedCard("80 GB, NVLink", 78 * 2**30, GPU_RATES[9, 0], NVLINK),
)


def _placement(ranks: int, scheme: str | None) -> Placement:
    return Placement(torch.device("cuda", 0), torch.bfloat16, scheme, ranks=ranks)


def _traffic(ranks: int, window: int) -> Traffic:
    return traffic(shard_config(EMU35, ranks), 2, 2 * window, window, USUAL_TOP_K)


def peak_bytes(ranks: int, scheme: str | None) -> int:
    demand = Demand(2 * PICTURE.tokens + 1200, 2048, WINDOWS[-1], PICTURE)
    placement = replace(_placement(ranks, scheme), offload=ranks == 1)
    return estimate(EMU35, VQ, placement, demand).total


def pass_seconds(card: AssumedCard, ranks: int, scheme: str | None, window: int) -> float:
    share, placement = shard_config(EMU35, ranks), _placement(ranks, scheme)
    if ranks == 1:
        return pass_cost(share, placement, card.rates)(window, context=CONTEXT)
    return exchange_cost(share, placement, card.rates, card.link)(window, context=CONTEXT)


def picture_seconds(card: AssumedCard, ranks: int, scheme: str | None, window: int) -> float:
    settled = 1 + AutoWindow.PRIOR * math.log2(window)
    return PICTURE.codes / settled * pass_seconds(card, ranks, scheme, window)


def _time(card: AssumedCard, ranks: int, scheme: str | None) -> str:
    if peak_bytes(ranks, scheme) > card.memory:
        return "does not fit"
    times = {window: picture_seconds(card, ranks, scheme, window) for window in WINDOWS}
    best = min(times, key=times.__getitem__)
    return f"{times[1]:.0f} / {times[best]:.0f} (window {best})"


def _table(labels: list[str], rows: Iterable[list[str]], counts: Iterable[int] = RANKS) -> str:
    head = [*labels, *(f"{ranks} card{'s' * (ranks > 1)}" for ranks in counts)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def tables() -> Iterator[str]:
    """Memory, bytes sent, and seconds a picture."""
    yield _table(
        ["Weights"],
        (
            [scheme or "bfloat16", *(f"{peak_bytes(n, scheme) / 2**30:.1f} GiB" for n in RANKS)]
            for scheme in (None, "int8", "int4")
        ),
    )
    yield _table(
        ["Window"],
        (
            [str(window), *(f"{_traffic(n, window).sent(n) / 1e6:.1f} MB" for n in RANKS)]
            for window in (1, 8, 32, 64)
        ),
    )
    yield _table(
        ["Card", "Weights"],
        (
            [card.name, scheme or "bfloat16", *(_time(card, n, scheme) for n in RANKS)]
            for card in CARDS
            for scheme in (None, "int8")
        ),
    )


def one_card() -> str:
    """Seconds a picture, for docs/performance.md."""
    small, _, large = CARDS
    cases = ((large, None), (large, "fp8"), (large, "int4"), (small, "int4"))
    rows = ([card.name, scheme or "bfloat16", _time(card, 1, scheme)] for card, scheme in cases)
    return _table(["Card", "Weights"], rows, [1])


if __name__ == "__main__":
    print(one_card(), *tables(), sep="\n\n")
