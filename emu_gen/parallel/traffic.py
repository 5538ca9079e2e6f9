"""What crosses between the ranks in a pass, and what that adds to the cost of a window."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from emu_gen.engine.cost import pass_cost
from emu_gen.engine.window import PassCost
from emu_gen.model.config import ModelConfig
from emu_gen.model.linear import linear_bytes
from emu_gen.model.placement import Placement
from emu_gen.parallel.shard import sends_best


class Traffic(NamedTuple):
    sums: int  # all-reduces
    summed: int  # the bytes of their tensors
    scores: int  # the bytes that each rank above 0 sends to rank 0

    def sent(self, ranks: int) -> int:
        """By a rank above 0. In a ring, each part of a sum goes round twice."""
        return self.summed * 2 * (ranks - 1) // ranks + self.scores


def traffic(share: ModelConfig, itemsize: int, rows: int, codes: int, top_k: int) -> Traffic:
    """Of a pass of `rows` tokens that samples `codes` codes. `share` is a rank's config."""
    sums = 2 * share.layers + 1  # the last joins the embedding
    head_rows = share.head_shapes()["code_head"][0]
    numbers = 2 * top_k if sends_best(top_k, head_rows) else head_rows
    return Traffic(sums, sums * rows * share.width * itemsize, codes * numbers * 4)


class Interconnect(NamedTuple):
    """In bytes that the device could read from its own memory in the same time."""

    byte: float  # to send one
    start: float  # for an all-reduce to get going


NVLINK, PCIE, LOOPBACK = Interconnect(10, 45e6), Interconnect(80, 30e6), Interconnect(20, 5e6)


@dataclass(frozen=True)
class ExchangeCost(PassCost):
    """Exchanges overlap with nothing. Over PCIe they soon make a wide window a loss."""

    start: float
    position: float

    def __call__(self, positions: int) -> float:
        return super().__call__(positions) + self.start + positions * self.position


def exchange_cost(share: ModelConfig, placement: Placement) -> ExchangeCost:
    link = _interconnect(placement)
    read = share.layers * sum(linear_bytes(s, placement) for s in share.layer_shapes().values())
    one = traffic(share, placement.dtype.itemsize, rows=2, codes=0, top_k=1)  # both branches
    return ExchangeCost(
        pass_cost(share, placement).arithmetic,
        one.sums * link.start / read,
        one.sent(placement.ranks) * link.byte / read,
    )


def _interconnect(placement: Placement) -> Interconnect:
    """By the kind of card. A measurement would make a seed unrepeatable."""
    if not placement.on_gpu:
        return LOOPBACK
    has_nvlink = torch.cuda.get_device_capability(placement.device) in (
        (8, 0),
        (9, 0),
        (10, 0),
        (10, 3),
    )
    is_slotted = "pcie" in torch.cuda.get_device_name(placement.device).lower()
    return NVLINK if has_nvlink and not is_slotted else PCIE
