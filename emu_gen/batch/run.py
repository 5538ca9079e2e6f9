"""From a prompt file to a finished folder: read, check, make what is missing, report."""

import logging
import socket
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

from emu_gen.batch import identity, privacy
from emu_gen.batch.batch import Batch
from emu_gen.batch.checks import first_requests
from emu_gen.batch.cluster import connection
from emu_gen.batch.folder import BatchFolder
from emu_gen.batch.progress import BatchProgress
from emu_gen.batch.report import write_report
from emu_gen.batch.row_parser import read_rows
from emu_gen.batch.rows import RowOptions
from emu_gen.batch.shards import ALL_ROWS, BatchShard
from emu_gen.errors import InputError
from emu_gen.families.catalog import default_model, rarest_task
from emu_gen.options import ModelOptions, with_absolute_paths
from emu_gen.tables.rows import RowErrors

log = logging.getLogger("emu_gen")

_CLOCK_SKEW = 3600  # seconds. Another node may still be writing a partial file this recent


@dataclass(frozen=True)
class BatchOptions:
    source: Path | None  # with none, the flags give the only row
    folder: BatchFolder
    rows: RowOptions
    model: ModelOptions
    seed: int | None = None
    limit: int | None = None
    dry_run: bool = False
    shard: BatchShard = ALL_ROWS
    ray: str | None = None  # an address
    workers: int | None = None


@dataclass(frozen=True)
class BatchSummary:
    batch: Batch
    progress: BatchProgress  # of this run
    counts: Counter[str]  # of the whole folder, by status


def run_batch(options: BatchOptions) -> BatchSummary:
    began = time.time()
    with _naming_the_node(options.shard):
        errors = RowErrors(options.source or "the command line")
        rows = read_rows(options.source, options.rows, errors)
        options.folder.layout.check(rows, errors)
        # On Ray the workers run the other checks. Do not start them for a file with errors.
        if errors and (not rows or options.ray):
            raise errors.combined()
        # The first request would choose the default model, and a later row may need the other one.
        if (task := rarest_task(row.request.task for row in rows)) != "t2i":
            model = options.model.model or default_model(task)
            options = replace(options, model=replace(options.model, model=model))
        described = identity.describe(options.model)
        batch = Batch.inspect(
            options.source, rows, options.folder, described, options.seed, options.limit
        )
        privacy.check_references(batch)

        try:
            if not errors and next(batch.unfinished(options.shard), None) is None:
                batch, progress = _open(batch, options)
            elif options.ray:
                batch, progress = _run_on_ray(batch, options, options.ray, errors.source)
            else:
                batch, progress = _run_locally(batch, options, errors)
        except KeyboardInterrupt:
            counts = batch.count()
            note = "%s of %s are done. The same command resumes the batch."
            log.warning(note, f"{counts['done']:,}", f"{counts.total():,}")
            raise
        if options.dry_run:
            return BatchSummary(batch, progress, batch.count())
        options.folder.sweep(began - (_CLOCK_SKEW if options.shard.count > 1 else 0))
        return BatchSummary(batch, progress, write_report(batch))


@contextmanager
def _naming_the_node(shard: BatchShard) -> Iterator[None]:
    """The shards of a job share one log, and a file may be missing on one node only."""
    try:
        yield
    except InputError as error:
        if shard.count == 1:
            raise
        raise InputError(f"shard {shard} on {socket.gethostname()}: ", error.message) from None


def _open(batch: Batch, options: BatchOptions) -> tuple[Batch, BatchProgress]:
    if not options.dry_run:
        batch = batch.open()
        if not batch.folder.metadata:
            privacy.remove_settings(batch, options.shard)
    elif options.ray:  # the workers look for the header, to confirm that they see this folder
        batch.folder.create(batch.seed, batch.model)
    else:
        batch.folder.check_writable()
    progress = BatchProgress(batch, sum(1 for _ in batch.unfinished(options.shard)))
    draws_seed = options.seed is None and any(row.request.seed is None for row in batch.rows)
    if progress.total and draws_seed and not options.dry_run:
        log.info("Seed %d.", batch.seed)
    suffix = batch.folder.layout.format
    if progress.total and any(row.request.is_blended for row in batch.rows):
        from emu_gen.media.metadata import lossy_mask_notes

        for note in lossy_mask_notes(suffix, f"--format {suffix}"):
            log.warning(note)
    return batch, progress


def _run_locally(
    batch: Batch, options: BatchOptions, errors: RowErrors
) -> tuple[Batch, BatchProgress]:
    from emu_gen.batch import local

    model = local.on_own_gpu(options.model, options.shard)
    largest = local.check(batch, options.shard, model, errors)
    batch, progress = _open(batch, options)
    if progress.total and not options.dry_run:
        local.run(batch, options.shard, model, largest, progress)
    return batch, progress


def _run_on_ray(
    batch: Batch, options: BatchOptions, address: str, source: Path | str
) -> tuple[Batch, BatchProgress]:
    model = with_absolute_paths(options.model)
    # Ray reports lost workers on standard output, which is reserved for the result.
    with redirect_stdout(sys.stderr), connection.connected(address, model, options.workers):
        from emu_gen.batch.cluster import driver

        batch, progress = _open(batch, options)
        pool = driver.make_pool(batch, source, model, options.workers)
        with closing(pool):
            largest = driver.check(pool, batch.selected_rows, min(pool.size, progress.total) or 1)
            if progress.total and not options.dry_run:
                requests = first_requests(batch.unfinished(), model) + largest
                # After a stop, close first: the report then has what the workers finished last.
                with progress.showing(), closing(pool):
                    driver.run(pool, batch, requests, progress)
    return batch, progress
