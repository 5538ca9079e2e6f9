"""Reading tensors, one at a time.

Files are read, not mapped: mapped pages count as the process's memory until the file is closed,
and a piece can be read straight into its place in a fused tensor.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from emu_gen.checkpoint.headers import StoredTensor
from emu_gen.errors import CheckpointError

# Read in parallel: one thread cannot saturate the disk.
READERS, BLOCK = 8, 16 * 2**20

Key = TypeVar("Key")
Value = TypeVar("Value")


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
        mapped = np.memmap(
            path, np.uint8, "r", entry.offset, (entry.shape[0], entry.shape[1] * size)
        )
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
    except ValueError:
        raise CheckpointError(f"{path} is cut off. Download it again.") from None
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
