"""The manifest and the contact sheet. Both are derived from the records."""

import itertools
import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from emu_gen.batch import sheet, thumbnails
from emu_gen.batch.batch import Batch
from emu_gen.batch.folder import VERSION, Record
from emu_gen.batch.layouts import MANIFEST, SHEET
from emu_gen.batch.rows import NOT_IN_DIGEST

STATUSES = ("done", "failed", "missing")
_ONLY_FOR_RESUMING = ("digest", "bytes", "offset", "holds", "default_lag")
_TRIES = 3


def write_report(batch: Batch, final: bool = True) -> Counter[str]:
    """Returns the items by status.

    This may overwrite the newer report of a shard that ends at the same moment. So a final report
    counts the items again after writing, and is written again if the counts have changed.
    """
    folder, counts = batch.folder, batch.count()
    title = folder.output.resolve().name
    pictures = Path(os.path.relpath(folder.output, folder.home)).as_posix()
    for attempt in itertools.count(1):
        page = sheet.render(title, _summary(batch), counts, pictures, _entries(batch))
        folder.write(folder.home / MANIFEST, map(_encode, _manifest(batch, counts)))
        folder.write(folder.home / SHEET, map(_encode, page))
        written, counts = counts, batch.count() if final else counts
        if counts == written or (counts["missing"] and attempt >= _TRIES):  # others still work
            break
    return counts


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a file's name need not be UTF-8


def _summary(batch: Batch) -> Record:
    summary = {"layout": batch.folder.layout.name, "model": batch.model["name"]}
    summary |= {key: batch.model[key] for key in ("revision", "lora") if key in batch.model}
    return summary | {"seed": batch.seed}


def _manifest(batch: Batch, counts: Counter[str]) -> Iterator[str]:
    """One JSON object, with a line for each item so that it can be streamed."""
    head = {"format": "emu-gen batch manifest", "version": VERSION} | _summary(batch)
    head |= {status: counts[status] for status in STATUSES}
    yield json.dumps(head, ensure_ascii=False).removesuffix("}") + ', "items": ['
    for number, entry in enumerate(_entries(batch)):
        yield ("," if number else "") + "\n" + json.dumps(entry, ensure_ascii=False)
    yield "\n]}\n"


def _entries(batch: Batch) -> Iterator[Record]:
    for item in batch.items():
        row, state = item.row, batch.folder.state(item)
        options = row.request.options()
        entry = {
            "row": row.index,
            "sample": item.sample,
            "id": row.id,
            "line" if isinstance(row.location, int) else "source": row.location,
            "path": item.name,
            "status": state["status"],
            "prompt": options.pop("prompt"),
            "task": options.pop("task"),
            "seed": item.first_seed,
            "seeds": [one.seed for one in item.requests] if item.parts > 1 else None,
            "options": {key: value for key, value in options.items() if key not in NOT_IN_DIGEST},
            "references": [Path(str(one)).name for one in row.request.images],
            "mask": row.request.mask and Path(str(row.request.mask)).name,
            "thumbnails": thumbnails.existing(batch.folder, row),
            "varied": dict(row.varied),
            "data": row.data,
        }
        entry |= {key: value for key, value in state.items() if key not in _ONLY_FOR_RESUMING}
        yield {key: value for key, value in entry.items() if value not in (None, [], {})}
