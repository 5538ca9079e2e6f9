"""A prompt file and its folder together: what is there, and what is still to be made."""

import functools
import itertools
import logging
import os
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from emu_gen.batch import identity
from emu_gen.batch.adapters import VariedAdapter
from emu_gen.batch.folder import BatchFolder, Record
from emu_gen.batch.layouts import MANIFEST, REPLACED, SHEET, BatchItem
from emu_gen.batch.rows import PromptRow
from emu_gen.batch.seeds import with_stored_offsets
from emu_gen.batch.shards import ALL_ROWS, BatchShard
from emu_gen.errors import InputError, OptionError
from emu_gen.io.files import file_id
from emu_gen.messages import Option

log = logging.getLogger("emu_gen")


@dataclass(frozen=True)
class Batch:
    source: Path | None  # the prompt file
    rows: list[PromptRow]
    folder: BatchFolder
    model: Record
    seed: int
    seed_is_given: bool
    limit: int | None  # only so many rows are made. The others still belong to it

    @classmethod
    def inspect(
        cls,
        source: Path | None,
        rows: list[PromptRow],
        folder: BatchFolder,
        model: Record,
        seed: int | None,
        limit: int | None,
    ) -> "Batch":
        """Reads the folder and changes nothing. Raises if this batch cannot go there."""
        # Look for these first: another shard writes its header before it writes them.
        pages = [path for name in (MANIFEST, SHEET) if os.path.lexists(path := folder.home / name)]
        header = folder.read_header()
        if header is None and pages and not folder.header_file.parent.exists():
            raise InputError(f"{pages[0]} is not from this batch. Choose another folder.")
        known = seed if seed is not None or header is None else header["seed"]
        drawn = secrets.randbelow(2**32) if known is None else known
        if header is not None:
            folder = folder.with_stored_names()
            rows = with_stored_offsets(rows, folder, drawn)
        if folder.mask_padding() == "all":
            rows = list(map(_uncropped, rows))
        batch = cls(source, rows, folder, model, drawn, seed is not None, limit)
        if header is not None:
            batch._check_model(header["model"])
        for page in pages:
            batch.protect_inputs(page)
        batch._check_outputs()
        return batch

    def _check_outputs(self) -> None:
        """Raises if the run would replace or move a file of the user's, or one of its inputs."""
        folder, unmatched = self.folder, set(self.folder.recorded_names())
        for item in self.items():
            if os.path.lexists(path := folder.output / item.name):
                if item.name not in unmatched and folder.record(item.name) is None:
                    raise InputError(
                        f"{path} is not from this batch. Move it, or use another folder."
                    )
                if self._is_input(path) and not folder.is_done(item):
                    self.protect_inputs(path)
                self._check_lag(item)
            if companion := folder.layout.companion(item):
                self.protect_inputs(folder.output / companion.name)
            unmatched.discard(item.name)
        for name in unmatched if folder.layout.is_scored else ():
            self.protect_inputs(folder.output / name)

    def _check_lag(self, item: BatchItem) -> None:
        """A window is in no digest, yet it replaces a lag that the model has as its default."""
        record, window = self.folder.record(item.name) or {}, item.row.request.window
        has_window = isinstance(window, int) and window > 1
        lag = record.get("default_lag") if item.matches(record) else None
        if lag and has_window != (lag == "off"):
            raise OptionError(
                "window",
                f"{self.folder.output} was begun {'with' if has_window else 'without'} the model's "
                "default lag, which a window above 1 turns off. Give the same ",
                *(Option("window"), " as before, or choose another folder."),
            )

    def protect_inputs(self, output: Path) -> None:
        """Raises if `output`, which the run is to change, is an input or a folder that has one."""
        if self._is_input(output):
            raise InputError(
                f"{output} is an output of this batch and is also read by it, so the run would "
                "overwrite its own input. Use a copy as the input, or choose another folder."
            )

    def _is_input(self, path: Path) -> bool:
        return file_id(path) in self._input_ids

    @functools.cached_property
    def _input_ids(self) -> set[tuple[int, int]]:
        """Of the inputs and the folders above them. Unlike paths, these see through links."""
        paths = {path for row in self.rows for path in row.files}
        real = {Path(os.path.realpath(path)) for path in (*paths, self.source) if path}
        above = {folder for path in real for folder in path.parents}
        return set(filter(None, map(file_id, real | above)))

    def _has_results(self) -> bool:
        return any(os.path.lexists(self.folder.output / n) for n in self.folder.recorded_names())

    def _check_model(self, stored: Record) -> None:
        difference = identity.difference(stored, self.model)
        changed = [key for key in identity.MAY_CHANGE if stored.get(key) != self.model[key]]
        if difference and self._has_results():
            raise InputError(
                f"{self.folder.output} holds the work of {difference}, or choose another folder."
            )
        if changed and self._has_results():
            flags = ", ".join(f"--{key.replace('_', '-')}" for key in changed)
            log.warning("This batch began with another %s. What is finished stays.", flags)

    def open(self) -> "Batch":
        """Creates the folder. If another shard has just done so, its drawn seed is adopted."""
        folder = self.folder
        header = folder.create(self.seed, self.model)
        folder.check_writable()
        self._check_model(header["model"])
        seed = self.seed if self.seed_is_given else header["seed"]
        model = header["model"] if self._has_results() else self.model
        if (seed, model) != (header["seed"], header["model"]):
            folder.write_header(seed, model)
        batch = replace(self, seed=seed, model=model)
        batch._reconcile()
        return batch

    def _reconcile(self) -> None:
        """Reports the outputs whose rows have changed or gone since the last run."""
        folder, unmatched = self.folder, set(self.folder.recorded_names())
        changed = 0
        for item in self.items():
            if item.name in unmatched and os.path.lexists(folder.output / item.name):
                if item.matches(folder.record(item.name) or {}):
                    folder.write_companion(item)  # a row's data can change without its pictures
                else:
                    changed += 1
            unmatched.discard(item.name)
        kept = folder.home / REPLACED
        if changed:
            log.warning(
                "The rows of %d outputs have changed. They are made again, and the old ones move "
                "to %s.",
                *(changed, kept),
            )
        left = sorted(name for name in unmatched if os.path.lexists(folder.output / name))
        if left:
            fate = f"move to {kept}" if folder.layout.is_scored else "stay, but leave the manifest"
            log.warning(
                "%d outputs, such as %s, no longer match any prompt row. They %s.",
                *(len(left), left[0], fate),
            )
        for name in left if folder.layout.is_scored else ():
            folder.forget(name)

    @property
    def selected_rows(self) -> list[PromptRow]:
        groups = itertools.groupby(self.rows, lambda row: row.index)
        return [row for _, group in itertools.islice(groups, self.limit) for row in group]

    def items(self) -> Iterator[BatchItem]:
        return self.folder.layout.items(self.rows, self.seed)

    def unfinished(self, shard: BatchShard = ALL_ROWS) -> Iterator[BatchItem]:
        """Lazy, so that an item that another process has made in the meantime is skipped.

        The rows of each adapter come together, because only they can share a pass.
        """
        by_adapter = defaultdict(list)
        for row in shard.of(self.selected_rows):
            by_adapter[row.adapter].append(row)
        items = self.folder.layout.items(itertools.chain(*by_adapter.values()), self.seed)
        return (item for item in items if not self.folder.is_done(item))

    def adapters(self, shard: BatchShard = ALL_ROWS) -> list[VariedAdapter | None]:
        return list(dict.fromkeys(row.adapter for row in shard.of(self.selected_rows)))

    def count(self) -> Counter[str]:
        """Items by status."""
        return Counter(self.folder.state(item)["status"] for item in self.items())


def _uncropped(row: PromptRow) -> PromptRow:
    """Its digest stays, so that its results do."""
    if row.request.mask is None or row.request.mask_padding is not None:
        return row
    return replace(row, request=replace(row.request, mask_padding="all"))
