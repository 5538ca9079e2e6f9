"""The one reader of a model's tensors: released or converted, whole or one rank's share.

Files are read, not mapped: mapped pages count as the process's memory until the file is closed,
and a piece can be read straight into its place in a fused tensor.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from emu_gen.checkpoint import layout
from emu_gen.checkpoint.headers import StoredTensor
from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.errors import CheckpointError
from emu_gen.io.files import file_id
from emu_gen.model.config import ModelConfig
from emu_gen.model.lowbit.formats import group_size
from emu_gen.model.parallel import SPLIT_BY_INPUTS, shard_config

# Read in parallel: one thread cannot saturate the disk.
READERS, BLOCK = 8, 16 * 2**20

Key = TypeVar("Key")
Value = TypeVar("Value")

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

    def within(self, share: Tensor) -> Tensor:
        (row, column), rows, columns = self.own, self.rows, self.columns
        block = share[row : row + rows.stop - rows.start]
        return (
            block[:, column : column + columns.stop - columns.start] if share.ndim == 2 else block
        )


class Share:
    """Where the released tensors lie in one rank's share of ours."""

    def __init__(self, config: ModelConfig, rank: int = 0, ranks: int = 1) -> None:
        self._rank, self._ranks = rank, ranks
        self.recipes = layout.recipes(config)
        self._own = layout.recipes(shard_config(config, ranks))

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


class TensorReader(Share):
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
        super().__init__(checkpoint.config, rank, ranks)
        self._checkpoint, self._hook, self._dtype = checkpoint, hook, dtype
        self._folder, self._entries = checkpoint.fetch(), checkpoint.entries
        self._check_unchanged = watch_shards(checkpoint)

    def __iter__(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """All of them. Only one is read ahead of the caller."""
        return read_ahead(self.recipes, self.read)

    def read(self, name: str) -> dict[str, Tensor]:
        """Its "weight", and its scales where it is stored quantised."""
        linear = layout.linear_name(name, self.recipes[name].shape)
        if self._checkpoint.scheme is None or linear is None:
            read = {"weight": self._read_values(name)}
        else:
            parts = [part for part in self._entries if part.startswith(f"{linear}.")]
            read = {part.rpartition(".")[2]: self._read_quantised(name, part) for part in parts}
        self._check_unchanged()
        return read

    def _read_values(self, name: str) -> Tensor:
        converted, pieces = self._checkpoint.is_converted, self.recipes[name].pieces
        entries = {source: self._entries[name if converted else source] for source, _ in pieces}
        dtype = self._dtype or reduce(torch.promote_types, (one.dtype for one in entries.values()))
        values, filled = torch.empty(self.own_shape(name), dtype=dtype, device="cpu"), 0
        for place in self.blocks(name):
            source, rows, columns, fused, (row, _) = place
            block, filled = place.within(values), row + rows.stop - rows.start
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


def watch_shards(checkpoint: Checkpoint) -> Callable[[], None]:
    """Returns a check to make after each read. Reading takes minutes, and a training run that
    saves in that time would otherwise give a mixture of two steps."""
    folder = checkpoint.fetch()
    paths = [folder / shard for shard in checkpoint.shards]
    before = list(map(file_id, paths))

    def check() -> None:
        if list(map(file_id, paths)) != before:
            where = checkpoint.source.where()
            raise CheckpointError(f"{where} was replaced while it was being read. Try again.")

    return check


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


def read_block(
    target: Tensor, folder: Path, entry: StoredTensor, row: int, column: int = 0
) -> Tensor:
    """Fills `target` with the block of a stored tensor that starts at this row and column."""
    if target.shape[1:] != entry.shape[1:]:
        return target.copy_(_columns(folder, entry, row, column, target.shape))
    if target.dtype == entry.dtype and target.is_contiguous():
        return _fill(target, folder, entry, row)
    return target.copy_(_fill(torch.empty(target.shape, dtype=entry.dtype), folder, entry, row))


def _columns(folder: Path, entry: StoredTensor, row: int, column: int, shape: torch.Size) -> Tensor:
    """Reads some columns through a memory map, which saves a system call for each row."""
    path, size = folder / entry.file, entry.dtype.itemsize
    try:
        if path.stat().st_size < entry.offset + entry.nbytes:
            raise CheckpointError(f"{path} is cut off. Download it again.")
        mapped = np.memmap(
            path, np.uint8, "r", entry.offset, (entry.shape[0], entry.shape[1] * size)
        )
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
    block = mapped[row : row + shape[0], column * size : (column + shape[1]) * size]
    return torch.from_numpy(np.array(block)).view(entry.dtype)


def read_tensor(folder: Path, entry: StoredTensor) -> Tensor:
    return _fill(torch.empty(entry.shape, dtype=entry.dtype, device="cpu"), folder, entry, 0)


def _fill(target: Tensor, folder: Path, entry: StoredTensor, first_row: int) -> Tensor:
    path = folder / entry.file
    skipped = first_row * entry.nbytes // entry.shape[0] if first_row else 0
    view = target.view(-1).view(torch.uint8).numpy().data

    def read(start: int) -> int:
        with path.open("rb") as file:
            file.seek(entry.offset + skipped + start)
            return file.readinto(view[start : start + BLOCK])

    try:
        with ThreadPoolExecutor(READERS) as pool:
            count = sum(pool.map(read, range(0, len(view), BLOCK)))
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
    if count != target.nbytes:
        raise CheckpointError(f"{path} is cut off. Download it again.")
    return target


def read_ahead(keys: Iterable[Key], read: Callable[[Key], Value]) -> Iterator[tuple[Key, Value]]:
    """Reads the next value while the caller works on this one, and never more than that."""
    with ThreadPoolExecutor(1, "emu-gen-read") as pool:
        pending = []
        for key in keys:
            pending.append((key, pool.submit(read, key)))
            if len(pending) == 2:
                yield pending[0][0], pending.pop(0)[1].result()
        while pending:
            yield pending[0][0], pending.pop(0)[1].result()
