"""Reading tensors, one at a time.

Files are read, not mapped: mapped pages count as the process's memory until the file is closed,
and a piece can be read straight into its place in a fused tensor.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from emu_gen.checkpoint.headers import StoredTensor
from emu_gen.checkpoint.layout import Recipe, recipes
from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.errors import CheckpointError

# One reader waits on each page that it first touches, and fills no SSD's or network's queue.
READERS, BLOCK = 8, 16 * 2**20

Key = TypeVar("Key")
Value = TypeVar("Value")


def read_fused(checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    """The released layout under the transformer's names, on the CPU, in the stored precision."""
    if checkpoint.scheme is not None:
        raise CheckpointError(
            f"{checkpoint.source.where()} is already quantised to {checkpoint.scheme}. Start "
            "from the released weights."
        )
    folder, plan = checkpoint.fetch(), recipes(checkpoint.config)
    if checkpoint.is_converted:
        return read_ahead(plan, lambda name: read_tensor(folder, checkpoint.entries[name]))
    return read_ahead(plan, lambda name: read_recipe(checkpoint, folder, plan[name]))


def read_recipe(checkpoint: Checkpoint, folder: Path, recipe: Recipe) -> Tensor:
    entries = [checkpoint.entries[piece.source] for piece in recipe.pieces]
    dtype = reduce(torch.promote_types, (entry.dtype for entry in entries))
    fused, row = torch.empty(recipe.shape, dtype=dtype, device="cpu"), 0
    for entry, (_, rows) in zip(entries, recipe.pieces, strict=True):
        place = fused[row : row + len(rows)]
        if entry.dtype == dtype:
            _fill(place, folder, entry, rows.start)
        else:
            place.copy_(
                _fill(torch.empty_like(place, dtype=entry.dtype), folder, entry, rows.start)
            )
        row += len(rows)
    fused[row:] = 0
    return fused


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
