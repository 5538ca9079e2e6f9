"""The one reader of a model's tensors: released or converted, whole or one rank's share."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from emu_gen.checkpoint import layout
from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.checkpoint.weights import read_ahead, read_block, read_tensor
from emu_gen.errors import CheckpointError
from emu_gen.model.lowbit.formats import group_size
from emu_gen.model.parallel import SPLIT_BY_INPUTS, shard_config

# Takes a tensor's released name, a block of its unquantised values to change in place, and the
# rows and the columns of that block. It runs on the reading thread.
Hook = Callable[[str, Tensor, slice, slice], None]


class Block(NamedTuple):
    """Part of a released tensor."""

    source: str
    rows: slice
    columns: slice
    fused: tuple[int, int]  # its first row and column in the whole of our tensor
    own: tuple[int, int]  # and in this rank's share


class TensorReader:
    """Gives the transformer's tensors by name, on the CPU and in the stored precision."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        rank: int = 0,
        ranks: int = 1,
        hook: Hook | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """`dtype` replaces the stored precision, for a hook whose changes that would round."""
        self._dtype = dtype
        self._checkpoint, self._rank, self._ranks, self._hook = checkpoint, rank, ranks, hook
        self._folder, self._entries = checkpoint.fetch(), checkpoint.entries
        self.recipes = layout.recipes(checkpoint.config)
        self._own = layout.recipes(shard_config(checkpoint.config, ranks))

    def __iter__(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """All of them. Only one is read ahead of the caller."""
        return read_ahead(self.recipes, self.read)

    def read(self, name: str) -> dict[str, Tensor]:
        """Its "weight", and its scales where it is stored quantised."""
        linear = layout.linear_name(name, self.recipes[name].shape)
        if self._checkpoint.scheme is None or linear is None:
            return {"weight": self._read_values(name)}
        parts = [part for part in self._entries if part.startswith(f"{linear}.")]
        return {part.rpartition(".")[2]: self._read_quantised(name, part) for part in parts}

    def own_shape(self, name: str) -> layout.Shape:
        shape = self._own[name].shape
        return (shape[0], shape[1] // self._ranks) if name == "embedding" else shape

    def blocks(self, name: str) -> Iterator[Block]:
        """A rank has a share of each piece, so that q, k, v and gate, up stay fused in order."""
        recipe, shape = self.recipes[name], (*self.own_shape(name), 1)
        by_inputs = is_split_by_inputs(name)
        by_outputs = not by_inputs and layout.linear_name(name, recipe.shape) is not None
        width = shape[1] // (len(recipe.pieces) if recipe.side_by_side else 1)
        left = self._rank * width * by_inputs
        row = own_row = column = 0
        for source, rows in recipe.pieces:
            count = len(rows)
            if by_outputs:  # A head's share is padded, so the last ranks have fewer rows, or none.
                count = shape[0] if layout.is_head(name) else count // self._ranks
            top = self._rank * count * by_outputs
            if share := rows[top : top + count]:
                yield Block(
                    source,
                    slice(share.start, share.stop),
                    slice(left, left + width),
                    (row + top, column + left),
                    (own_row, column),
                )
            if recipe.side_by_side:
                column += width
            else:
                row, own_row = row + len(rows), own_row + count

    def _read_values(self, name: str) -> Tensor:
        converted, pieces = self._checkpoint.is_converted, self.recipes[name].pieces
        entries = {source: self._entries[name if converted else source] for source, _ in pieces}
        dtype = self._dtype or reduce(torch.promote_types, (one.dtype for one in entries.values()))
        values, filled = torch.empty(self.own_shape(name), dtype=dtype, device="cpu"), 0
        for source, rows, columns, fused, (row, column) in self.blocks(name):
            filled = row + rows.stop - rows.start
            block = values[row:filled]
            if values.ndim == 2:
                block = block[:, column : column + columns.stop - columns.start]
            corner = fused if converted else (rows.start, columns.start)
            read_block(block, self._folder, entries[source], *corner)
            if self._hook is not None:
                self._hook(source, block, rows, columns)
        values[filled:] = 0
        return values

    def _read_quantised(self, name: str, part: str) -> Tensor:
        """A rank's share has the very numbers of the whole matrix's quantisation."""
        entry, kind = self._entries[part], part.rpartition(".")[2]
        if self._ranks == 1:
            return read_tensor(self._folder, entry)
        if is_split_by_inputs(name):
            if kind in ("scale", "zero"):
                return self._own_groups(name, read_tensor(self._folder, entry))
            share = torch.empty(entry.shape[0], entry.shape[1] // self._ranks, dtype=entry.dtype)
            return read_block(share, self._folder, entry, 0, self._rank * share.shape[1])
        if kind == "column_scale":
            return read_tensor(self._folder, entry)
        share = torch.zeros(self._own[name].shape[0], entry.shape[1], dtype=entry.dtype)
        for _, rows, _, (fused_row, _), (row, column) in self.blocks(name):
            if column == 0:  # pieces that lie side by side share their rows
                read_block(share[row:][: rows.stop - rows.start], self._folder, entry, fused_row)
        return share

    def _own_groups(self, name: str, scales: Tensor) -> Tensor:
        if self._checkpoint.scheme != "int4":  # one scale a row
            return scales
        # Where a cut falls inside a group, as it never does in the 34B model, the share has
        # smaller groups that repeat its numbers.
        group, own_group = (group_size(one[name].shape[1]) for one in (self.recipes, self._own))
        repeated = scales.repeat_interleave(group // own_group, dim=1)
        return repeated.chunk(self._ranks, dim=1)[self._rank]


def is_split_by_inputs(name: str) -> bool:
    return name == "embedding" or name.removesuffix(".weight").split(".")[-1] in SPLIT_BY_INPUTS


def read_fused(checkpoint: Checkpoint, hook: Hook | None = None) -> Iterator[tuple[str, Tensor]]:
    """The whole, unquantised tensors."""
    if checkpoint.scheme is not None:
        raise CheckpointError(
            f"{checkpoint.source.where()} is already quantised to {checkpoint.scheme}. Start "
            "from the released weights."
        )
    return ((name, parts.pop("weight")) for name, parts in TensorReader(checkpoint, hook=hook))
