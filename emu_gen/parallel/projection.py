"""The docs' projections: `python -m emu_gen.parallel.projection`. Nothing is measured."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from emu_gen.checkpoint.footprint import Demand, estimate
from emu_gen.engine.cost import pass_weights
from emu_gen.engine.window import WINDOWS, AutoWindow
from emu_gen.model.cache import slot_bytes
from emu_gen.model.config import EMU35
from emu_gen.model.linear import linear_bytes
from emu_gen.model.parallel import shard_config
from emu_gen.model.placement import Placement
from emu_gen.parallel.traffic import Traffic, traffic
from emu_gen.sizes import Grid
from emu_gen.tasks import TASKS
from vq_decoder import EMU35 as VQ

RANKS = (2, 4, 8)
PICTURE = Grid(64, 64)
SMALL_KERNELS = 15e-6  # seconds a layer, which more cards do not shorten


class Card(NamedTuple):
    """Rates that it is assumed to sustain, a second."""

    name: str
    memory: float  # bytes free
    read: float  # bytes
    operations: float  # in bfloat16
    link: float  # bytes to the next card
    latency: float  # seconds an all-reduce


CARDS = (
    Card("24 GB, PCIe", 23 * 2**30, 0.85e12, 130e12, 12e9, 30e-6),
    Card("48 GB, PCIe", 44 * 2**30, 0.75e12, 200e12, 20e9, 30e-6),
    Card("80 GB, NVLink", 78 * 2**30, 2.6e12, 650e12, 250e9, 15e-6),
)


def _placement(ranks: int, scheme: str | None) -> Placement:
    return Placement(torch.device("cuda", 0), torch.bfloat16, scheme, ranks=ranks)


def _traffic(ranks: int, window: int) -> Traffic:
    return traffic(shard_config(EMU35, ranks), 2, 2 * window, window, TASKS["t2i"]["top_k"])


def peak_bytes(ranks: int, scheme: str | None) -> int:
    demand = Demand(2 * PICTURE.tokens + 1200, 2048, WINDOWS[-1], PICTURE)
    placement = replace(_placement(ranks, scheme), offload=ranks == 1)
    return estimate(EMU35, VQ, placement, demand).total


def pass_seconds(card: Card, ranks: int, scheme: str | None, window: int) -> float:
    """Halfway through a picture, with both guidance branches."""
    share, placement = shard_config(EMU35, ranks), _placement(ranks, scheme)
    weights = share.layers * sum(linear_bytes(s, placement) for s in share.layer_shapes().values())
    weights += linear_bytes(share.head_shapes()["code_head"], placement, head=True)
    operations = 4 * window * pass_weights(share)
    own = math.hypot(weights / card.read, operations / card.operations)
    own += PICTURE.tokens * slot_bytes(share, placement) / card.read + share.layers * SMALL_KERNELS
    if ranks == 1:
        return own
    sent = _traffic(ranks, window)
    # Rank 0 takes in the scores of all the others over its one link.
    return (
        own + sent.sums * card.latency + (sent.sent(ranks) + (ranks - 2) * sent.scores) / card.link
    )


def picture_seconds(card: Card, ranks: int, scheme: str | None, window: int) -> float:
    settled = 1 + AutoWindow.PRIOR * math.log2(window)
    return PICTURE.codes / settled * pass_seconds(card, ranks, scheme, window)


def _time(card: Card, ranks: int, scheme: str | None) -> str:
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
    fp8 = large._replace(operations=2 * large.operations)
    cases = ((large, None), (fp8, "fp8"), (large, "int4"), (small, "int4"))
    rows = ([card.name, scheme or "bfloat16", _time(card, 1, scheme)] for card, scheme in cases)
    return _table(["Card", "Weights"], rows, [1])


if __name__ == "__main__":
    print(one_card(), *tables(), sep="\n\n")
