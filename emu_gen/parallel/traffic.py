"""What crosses between the ranks in a pass, and what that adds to the cost of a window."""

from dataclasses import replace
from typing import NamedTuple

import torch

from emu_gen.engine.cost import PassCost, Rates, pass_cost
from emu_gen.model.config import ModelConfig
from emu_gen.model.devices import nvidia_capability
from emu_gen.model.placement import Placement
from emu_gen.parallel.shard import sends_best

USUAL_TOP_K = 5120


class Traffic(NamedTuple):
    sums: int  # all-reduces
    summed: int  # the bytes of their tensors
    scores: int  # the bytes that each rank above 0 sends to rank 0

    def sent(self, ranks: int) -> int:
        """By a rank above 0. In a ring, each part of a sum goes round twice."""
        return self.summed * 2 * (ranks - 1) // ranks + self.scores


def traffic(share: ModelConfig, itemsize: int, rows: int, codes: int, top_k: int) -> Traffic:
    """Of a pass of `rows` tokens that samples `codes` codes. `share` is a rank's config."""
    sums = 2 * share.all_layers + 1  # the last joins the embedding
    head_rows = share.head_shapes()["code_head"][0]
    numbers = 2 * top_k if sends_best(top_k, head_rows) else head_rows
    return Traffic(sums, sums * rows * share.width * itemsize, codes * numbers * 4)


class Interconnect(NamedTuple):
    rate: float  # bytes a second to the next rank
    latency: float  # seconds for an all-reduce to start


NVLINK = Interconnect(250e9, 15e-6)
PCIE = Interconnect(12e9, 30e-6)
LOOPBACK = Interconnect(1e9, 250e-6)
_WITH_NVLINK = ((8, 0), (9, 0), (10, 0), (10, 3))  # the compute capabilities of data-centre cards


def exchange_cost(
    share: ModelConfig,
    placement: Placement,
    rates: Rates | None = None,
    link: Interconnect | None = None,
) -> PassCost:
    """Exchanges overlap with nothing. Over PCIe they soon make a wide window a loss."""
    own, link = pass_cost(share, placement, rates), link or _interconnect(placement)
    one = traffic(share, placement.dtype.itemsize, rows=2, codes=1, top_k=USUAL_TOP_K)
    # Rank 0 takes in the scores of all the others over its one link.
    sent = one.sent(placement.ranks) + (placement.ranks - 2) * one.scores
    return replace(
        own,
        per_pass=own.per_pass + one.sums * link.latency,
        per_position=own.per_position + sent / link.rate,
    )


def _interconnect(placement: Placement) -> Interconnect:
    """By the kind of card. A measurement would make a seed unrepeatable."""
    if not placement.kind.cuda_api:
        return LOOPBACK
    has_nvlink = nvidia_capability(placement.device) in _WITH_NVLINK
    is_slotted = "pcie" in torch.cuda.get_device_name(placement.device).lower()
    return NVLINK if has_nvlink and not is_slotted else PCIE
