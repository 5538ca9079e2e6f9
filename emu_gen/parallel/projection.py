"""Seconds for a picture, by the cost model. Nothing is measured.

`python -m emu_gen.parallel.projection` prints the docs' tables.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from emu_gen.checkpoint.fitting import TEXT_TOKENS
from emu_gen.checkpoint.footprint import Demand, estimate
from emu_gen.engine import cost
from emu_gen.engine.cost import GPU_RATES, PassCost, Rates, pass_cost
from emu_gen.engine.graphs import ROW_BUCKETS
from emu_gen.engine.methods.diagonal import rows_of
from emu_gen.engine.methods.wavefront import waves
from emu_gen.engine.methods.window import WINDOWS, assumed_codes
from emu_gen.families.catalog import FLASHAR, U0_4B
from emu_gen.model.config import EMU35, ModelConfig
from emu_gen.model.parallel import shard_config
from emu_gen.model.placement import Placement
from emu_gen.options import BATCH_SIZE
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
LAGS = (16, 8, 4, 1)
PICTURE = Grid(64, 64)
CONTEXT = PICTURE.tokens // 2  # on average, over a picture
_UNITS = (("hours", 3600), ("minutes", 60))
GUESSES_THAT_HOLD = (1.0, 0.5)  # of those assumed. These give the two ends of each range


class AssumedCard(NamedTuple):
    name: str
    memory: float  # bytes free
    rates: Rates
    link: Interconnect
    half: str = "bfloat16"  # its 16-bit format


H100 = AssumedCard("H100, 80 GB", 78 * 2**30, GPU_RATES[9, 0], NVLINK)
L40S = AssumedCard("L40S, 48 GB", 44 * 2**30, Rates(0.75e12, 200e12), PCIE._replace(rate=20e9))
RTX_4090 = AssumedCard("RTX 4090, 24 GB", 23.5 * 2**30, GPU_RATES[8, 9], PCIE)
RTX_4080 = AssumedCard("RTX 4080, 16 GB", 15.5 * 2**30, Rates(0.6e12, 80e12), PCIE)
RTX_4070 = AssumedCard("RTX 4070, 12 GB", 11.6 * 2**30, Rates(0.4e12, 46e12), PCIE)
RTX_4060 = AssumedCard("RTX 4060, 8 GB", 7.6 * 2**30, Rates(0.22e12, 24e12), PCIE)
T4 = AssumedCard("T4, 15 GB", 14.5 * 2**30, GPU_RATES[7, 5], PCIE, "float16")
ALL_CARDS = (H100, L40S, RTX_4090, RTX_4080, T4, RTX_4070, RTX_4060)
CARDS = (RTX_4090, L40S, H100)  # those that are projected in groups

_LARGE = (
    *((H100, scheme) for scheme in (None, "int8", "fp8", "int4")),
    *((L40S, scheme) for scheme in ("int8", "fp8")),
    (RTX_4090, "int4"),
)
_SMALL = (
    (H100, None),
    (RTX_4090, None),
    (RTX_4080, None),
    (T4, None),
    (RTX_4070, "int8"),
    (RTX_4060, "int4"),
)
_ONE_CARD = (("`u0-flash`", FLASHAR, _LARGE), ("`u0-4b`", U0_4B, _SMALL), ("34B", EMU35, _LARGE))


def _placement(ranks: int, scheme: str | None) -> Placement:
    return Placement(torch.device("cuda", 0), torch.bfloat16, scheme, ranks=ranks)


def _traffic(ranks: int, window: int) -> Traffic:
    return traffic(shard_config(EMU35, ranks), 2, 2 * window, window, USUAL_TOP_K)


def peak_bytes(ranks: int, scheme: str | None) -> int:
    demand = Demand(2 * PICTURE.tokens + TEXT_TOKENS, 2048, WINDOWS[-1], PICTURE)
    placement = replace(_placement(ranks, scheme), offload=ranks == 1)
    return estimate(EMU35, VQ, placement, demand).total


def pass_seconds(card: AssumedCard, ranks: int, scheme: str | None, window: int) -> float:
    share, placement = shard_config(EMU35, ranks), _placement(ranks, scheme)
    if ranks == 1:
        return pass_cost(share, placement, card.rates)(window, context=CONTEXT)
    return exchange_cost(share, placement, card.rates, card.link)(window, context=CONTEXT)


def _range(values: Iterable[float], form: Callable[[float], str] = "{:,.0f}".format) -> str:
    """One figure where the rate of guesses makes no difference."""
    return "–".join(dict.fromkeys(map(form, values)))


def _time(card: AssumedCard, ranks: int, scheme: str | None) -> str:
    if peak_bytes(ranks, scheme) > card.memory:
        return "does not fit"
    one_pass = partial(pass_seconds, card, ranks, scheme)
    best = (_at_best_window(one_pass, share)[1] for share in GUESSES_THAT_HOLD)
    return f"{PICTURE.codes * one_pass(1):.0f} / {_range(best)}"


def _at_best_window(
    one_pass: Callable[[int], float], share: float, grid: Grid = PICTURE
) -> tuple[float, float]:
    """The passes and the seconds for a picture, given the seconds of a pass by its window."""
    counts = {window: grid.codes / assumed_codes(window, share) for window in WINDOWS}
    best = min(WINDOWS, key=lambda window: counts[window] * one_pass(window))
    return counts[best], counts[best] * one_pass(best)


def _sampling(
    config: ModelConfig,
    one_pass: PassCost,
    jobs: int,
    prefix: int,
    share: float,
    grid: Grid = PICTURE,
) -> tuple[float, float]:
    """The passes and the seconds for `jobs` pictures together, each after `prefix` tokens."""
    if not config.vertical_layers:
        halfway = partial(one_pass, jobs=jobs, context=prefix + grid.tokens // 2)
        return _at_best_window(halfway, share, grid)
    # The first pass feeds the prompt's last token, and the last diagonal is never fed.
    lengths = [1] + [len(rows_of(grid, diagonal)) for diagonal in range(sum(grid) - 2)]
    return len(lengths), _seconds(one_pass, lengths, jobs, prefix)


def _seconds(one_pass: PassCost, lengths: list[int], jobs: int = 1, prefix: int = 0) -> float:
    """For passes that feed so many tokens to each branch, and are padded to a graph's shape."""
    seconds = 0.0
    for index, length in enumerate(lengths):
        rows = 2 * jobs * length
        padding = next((size for size in ROW_BUCKETS if size >= rows), rows) - rows
        padded = replace(one_pass, multiply=one_pass.multiply * (rows + padding) / rows)
        seconds += padded(length, jobs, prefix + sum(lengths[: index + 1]))
    return seconds


def _rounded(seconds: float) -> str:
    return f"{seconds:.1f}" if seconds < 9.95 else f"{seconds:.0f}"


def picture_time(config: ModelConfig, placement: Placement, grid: Grid) -> str:
    """Such as `37–49 s on one RTX 4060`. One architecture's cards differ fourfold in speed, so a
    card is taken for the one of the docs' tables that is nearest to it in memory."""
    rates, where = None, "an M4 Pro" if placement.kind.wide else "two cores"
    if placement.kind.cuda_api:
        total = torch.cuda.get_device_properties(placement.device).total_memory
        card = min(ALL_CARDS, key=lambda card: abs(card.memory - total))
        rates, name = card.rates, card.name.partition(",")[0]
        where = f"{placement.ranks} × {name}" if placement.ranks > 1 else f"one {name}"
    cost_of = exchange_cost if placement.ranks > 1 else pass_cost
    one_pass = cost_of(shard_config(config, placement.ranks), placement, rates)
    times = [_sampling(config, one_pass, 1, 0, share, grid)[1] for share in GUESSES_THAT_HOLD]
    if times[-1] < 1:
        return f"under a second on {where}"
    unit, length = next((one for one in _UNITS if times[0] >= 2 * one[1]), ("s", 1))
    return f"{_range((time / length for time in times), _rounded)} {unit} on {where}"


def _one_card_cells(config: ModelConfig, card: AssumedCard, scheme: str | None) -> Iterator[str]:
    """The passes for a picture, then seconds for a picture, an edit, and each of a batch."""
    placement = replace(_placement(1, scheme), offload=True)
    one_pass = pass_cost(config, placement, card.rates)
    yield _range(_sampling(config, one_pass, 1, 0, share)[0] for share in GUESSES_THAT_HOLD)
    for jobs, reference in ((1, None), (1, PICTURE), (BATCH_SIZE, None)):
        prefix = reference.tokens if reference else 0
        tokens = jobs * (2 * (PICTURE.tokens + prefix) + TEXT_TOKENS)
        demand = Demand(tokens, 2048, WINDOWS[-1], PICTURE, reference)
        # A batch has to keep its cache while the VQ network works. A lone request may release it.
        room = card.memory if jobs == 1 else math.inf
        if estimate(config, VQ, placement, demand, low_memory=True, room=room).total > card.memory:
            yield "does not fit" if jobs == 1 else "fewer fit"
            continue
        prefill = one_pass(prefix, context=prefix // 2) if reference else 0
        times = (
            prefill + _sampling(config, one_pass, jobs, prefix, share)[1] / jobs
            for share in GUESSES_THAT_HOLD
        )
        yield _range(times, _rounded) + " s"


def _markdown(head: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def _table(labels: list[str], rows: Iterable[list[str]]) -> str:
    return _markdown([*labels, *(f"{ranks} cards" for ranks in RANKS)], rows)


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
    """Seconds a picture, for each kind of model."""
    head = [
        "Model",
        "Card",
        "Weights",
        "Passes",
        "Picture",
        "Edit",
        f"Each of {BATCH_SIZE} at once",
    ]
    return _markdown(
        head,
        (
            [name, card.name, scheme or card.half, *_one_card_cells(config, card, scheme)]
            for name, config, cases in _ONE_CARD
            for card, scheme in cases
        ),
    )


def with_lags() -> str:
    """Seconds a picture. The passes are exact, so no rate of guesses comes into it."""
    lengths = {lag: list(map(len, waves(PICTURE, lag))) for lag in LAGS}

    def cells(one_pass: PassCost) -> list[str]:
        return [f"{_rounded(_seconds(one_pass, one))} s" for one in lengths.values()]

    rows = (
        [
            name,
            card.name,
            scheme or card.half,
            *cells(pass_cost(config, _placement(1, scheme), card.rates)),
        ]
        for name, config, cases in _ONE_CARD
        if not config.vertical_layers
        for card, scheme in cases
    )
    head = (f"Lag {lag}: {len(one):,} passes" for lag, one in lengths.items())
    return _markdown(["Model", "Card", "Weights", *head], rows)


def assumptions() -> Iterator[str]:
    """The cards, and what depends on the weights' format."""
    yield _markdown(
        ["Card", "Reads", "16-bit arithmetic", "Link to other cards", "Start of an all-reduce"],
        (
            [
                name,
                f"{rates.read / 1e12:g} TB/s",
                f"{rates.operations / 1e12:g} TFLOP/s",
                f"{link.rate / 1e9:g} GB/s",
                f"{link.latency * 1e6:g} µs",
            ]
            for name, _, rates, link, _ in ALL_CARDS
        ),
    )
    yield _markdown(
        ["Weights", "Arithmetic against bfloat16", "Launches a layer"],
        (
            [scheme or "bfloat16", f"{speed:g}×", str(cost.LAUNCHES[scheme])]
            for scheme, speed in cost.MATMUL_SPEED.items()
        ),
    )


if __name__ == "__main__":
    print(one_card(), with_lags(), *tables(), *assumptions(), sep="\n\n")
