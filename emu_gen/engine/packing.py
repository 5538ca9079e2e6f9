"""The feeds of a pass as rows, one sequence after another, and their way to the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from emu_gen.engine.work import Feed
from emu_gen.model.attention import Span
from emu_gen.model.cache import SCRATCH


class Packed(NamedTuple):
    tokens: list[int]
    positions: list[int]
    slots: list[int]
    spans: list[Span]
    vertical_spans: list[Span]  # the same for a diagonal model's vertical layers

    def table(self, rows: int, tiles: Sequence[Span]) -> list[int]:
        """Tiles, positions and slots in one list, for one copy. Spare rows go to the scratch."""
        spare = rows - len(self.tokens)
        flat = [number for tile in tiles for number in tile]
        return flat + self.positions + [0] * spare + self.slots + [SCRATCH] * spare


def split_table(table: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Tiles [tiles, 5], positions [rows] and slots [rows]."""
    tiles, positions, slots = table.split([len(table) - 2 * rows, rows, rows])
    # Compiled code specialises on whether an argument is a view, and on its alignment.
    return tiles.view(-1, len(Span._fields)), positions, slots.clone()


def pack(feeds: Sequence[Feed]) -> Packed:
    packed = Packed([], [], [], [], [])
    for tokens, start, cached, positions, blocks, prefix in feeds:
        row = len(packed.tokens)
        packed.tokens.extend(tokens)
        packed.positions.extend(positions or range(cached, cached + len(tokens)))
        packed.slots.extend(range(start + cached, start + cached + len(tokens)))
        if causal := len(tokens) - sum(blocks):
            packed.spans.append(Span(row, causal, start, cached))
            packed.vertical_spans.append(packed.spans[-1])  # though nothing reads the result
        row, cached = row + causal, cached + causal
        for rows in blocks:
            packed.spans.append(Span(row, rows, start, cached, cached + rows))
            codes = cached - prefix  # in the vertical layers, a code does not see the prefix
            packed.vertical_spans.append(Span(row, rows, start + prefix, codes, codes + rows))
            row, cached = row + rows, cached + rows
    return packed


def integers(numbers: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
    return torch.from_numpy(np.array(numbers, dtype=np.int64))


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies through pinned memory, since any other copy to a GPU makes the host wait."""
    if tensor.device == device:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)
