"""The feeds of a pass as rows, one sequence after another, and their way to the device."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from emu_gen.engine.work import Feed
from emu_gen.model.attention import Span
from emu_gen.model.cache import SCRATCH
from emu_gen.model.devices import KINDS
from emu_gen.model.lowbit.products import UNPAIRED


class Packed(NamedTuple):
    tokens: list[int]
    positions: list[int]
    slots: list[int]
    partners: list[int]  # for each row, the row of the same token in the unconditional branch
    spans: list[Span]
    vertical_spans: list[Span]  # the same for a diagonal model's vertical layers

    def table(self, rows: int, tiles: Sequence[Span]) -> list[int]:
        """All that `split_table` gives, in one list for one copy. Spare rows go to the scratch."""
        spare = rows - len(self.tokens)
        flat = [number for tile in tiles for number in tile]
        flat += self.positions + [0] * spare + self.slots + [SCRATCH] * spare
        return flat + self.partners + [UNPAIRED] * spare


def split_table(table: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Tiles [tiles, 6], and positions, slots and partners, each [rows]."""
    tiles, positions, slots, partners = table.split([len(table) - 3 * rows, rows, rows, rows])
    # Compiled code specialises on whether an argument is a view, and on its alignment.
    return tiles.view(-1, len(Span._fields)), positions, slots.clone(), partners.clone()


def pack(feeds: Sequence[Feed]) -> Packed:
    packed = Packed([], [], [], _partners(feeds), [], [])
    for feed in feeds:
        tokens, start, cached, blocks = feed.tokens, feed.start, feed.cached, feed.blocks
        row, positions, prefix = len(packed.tokens), feed.positions, feed.prefix
        packed.tokens.extend(tokens)
        packed.positions.extend(positions or range(cached, cached + len(tokens)))
        packed.slots.extend(range(start + cached, start + cached + len(tokens)))
        if causal := len(tokens) - sum(blocks):
            packed.spans.append(Span(row, causal, start, cached, 0, int(bool(positions))))
            packed.vertical_spans.append(packed.spans[-1])  # though nothing reads the result
        row, cached = row + causal, cached + causal
        for rows in blocks:
            packed.spans.append(Span(row, rows, start, cached, cached + rows))
            codes = cached - prefix  # in the vertical layers, a code does not see the prefix
            packed.vertical_spans.append(Span(row, rows, start + prefix, codes, codes + rows))
            row, cached = row + rows, cached + rows
    return packed


def _partners(feeds: Sequence[Feed]) -> list[int]:
    edges = [0, *accumulate(len(feed.tokens) for feed in feeds)]
    partners = [UNPAIRED] * edges[-1]
    for number, feed in enumerate(feeds):
        for from_end, index in enumerate(feed.paired, -len(feed.paired)):
            partners[edges[number] + index] = edges[number + 2] + from_end
    return partners


def integers(numbers: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
    return torch.from_numpy(np.array(numbers, dtype=np.int64))


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies to a card through pinned memory, since any other copy makes the host wait."""
    if tensor.device == device or not KINDS[device.type].cuda_api:
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)
