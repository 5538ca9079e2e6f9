"""A row with an id keeps the seed that it was made with when other rows come and go.

A row's seed is the batch's plus an offset, which is at first the row's position. Each record
stores that offset. It is used again only if it reproduces the record's digest, so a changed row or
another `--seed` starts from the position again.
"""

import contextlib
import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from emu_gen.batch.folder import BatchFolder
from emu_gen.batch.layouts import MANIFEST
from emu_gen.batch.rows import PromptRow
from emu_gen.request import SEEDS


def with_stored_offsets(rows: list[PromptRow], folder: BatchFolder, seed: int) -> list[PromptRow]:
    if not any(row.id for row in rows):
        return rows
    # The combinations of one row share an offset.
    groups = [list(group) for _, group in itertools.groupby(rows, lambda row: row.index)]
    listed = functools.cache(lambda: _offsets_in_manifest(folder, seed))
    stored = [_stored_offset(group, folder, seed, listed) for group in groups]
    if all(one in (None, group[0].offset) for one, group in zip(stored, groups, strict=True)):
        return rows
    # Identical rows must not share a seed. Those that have results choose first.
    taken: dict[bytes, set[int]] = defaultdict(set)
    for at in sorted(range(len(groups)), key=lambda at: stored[at] is None):
        if (first := groups[at][0]).request.seed is None:
            offset = first.offset if (kept := stored[at]) is None else kept
            while not taken[first.digest].isdisjoint(range(offset, offset + first.count)):
                offset += 1
            taken[first.digest].update(range(offset, offset + first.count))
            groups[at] = [replace(row, offset=offset) for row in groups[at]]
    return [row for group in groups for row in group]


def _stored_offset(
    group: list[PromptRow], folder: BatchFolder, seed: int, listed: Callable[[], dict[str, int]]
) -> int | None:
    if group[0].id is None or group[0].request.seed is not None:
        return None
    for item in folder.layout.items(group, seed):
        if record := folder.record(item.name):
            if record.get("digest") == item.digest:
                return item.row.offset
            offset = record["offset"] if "offset" in record else listed().get(item.name)
            if type(offset) is int:
                moved = replace(item, row=replace(item.row, offset=offset))
                if record.get("digest") == moved.digest:
                    return offset
    return None


def _offsets_in_manifest(folder: BatchFolder, seed: int) -> dict[str, int]:
    """The records of emu-gen's first release hold no offset, but its manifest has each seed."""
    offsets = {}
    with contextlib.suppress(OSError), (folder.home / MANIFEST).open("rb") as lines:
        for line in lines:  # it has a line for each item
            with contextlib.suppress(ValueError, LookupError, TypeError):
                entry = json.loads(line.rstrip(b",\r\n"))
                offsets[entry["path"]] = (entry["seed"] - entry["sample"] - seed) % SEEDS
    return offsets
