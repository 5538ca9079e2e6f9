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

from emu_gen.batch import identity, ray_setup
from emu_gen.batch.batch import Batch
from emu_gen.batch.entries import Faults
from emu_gen.batch.folder import Folder
from emu_gen.batch.progress import Progress
from emu_gen.batch.report import write_report
from emu_gen.batch.rows import Reading, read_rows
from emu_gen.batch.shards import WHOLE, Shard
from emu_gen.errors import InputError
from emu_gen.options import ModelOptions
from emu_gen.tasks import SINGLE_IMAGE, default_model

log = logging.getLogger("emu_gen")

_CLOCK_SKEW = 3600  # seconds. A newer unfinished file may be another node's, and in use


@dataclass(frozen=True)
class Order:
    source: Path
    folder: Folder
    reading: Reading
    options: ModelOptions
    seed: int | None = None
    metadata: bool = True
    dry_run: bool = False
    shard: Shard = WHOLE
    ray: str | None = None  # an address
    workers: int | None = None


@dataclass(frozen=True)
class Summary:
    batch: Batch
    progress: Progress  # of this run
    counts: Counter[str]  # of the whole folder, by status


def run_batch(order: Order) -> Summary:
    began = time.time()
    with _naming_the_node(order.shard):
        faults = Faults(order.source)
        rows = read_rows(order.source, order.reading, faults)
        order.folder.layout.check(rows, faults)
        # Workers do the checks that need the model, and a faulty file is not worth starting them.
        if faults and (not rows or order.ray):
            raise faults.error()
        tasks = (row.request.task for row in rows if row.request.task not in SINGLE_IMAGE)
        model = order.options.model or default_model(next(tasks, "t2i"))
        order = replace(order, options=replace(order.options, model=model))
        batch = Batch.look(rows, order.folder, identity.describe(order.options), order.seed)

        if not faults and next(batch.unfinished(order.shard), None) is None:
            batch, progress = _open(batch, order)
        elif order.ray:
            batch, progress = _on_ray(batch, order, order.ray)
        else:
            batch, progress = _alone(batch, order, faults)
        if order.dry_run:
            return Summary(batch, progress, batch.count())
        order.folder.sweep(began - (_CLOCK_SKEW if order.shard.count > 1 else 0))
        return Summary(batch, progress, write_report(batch))


@contextmanager
def _naming_the_node(shard: Shard) -> Iterator[None]:
    """The shards of a job share one log, and a file may be missing on one node only."""
    try:
        yield
    except InputError as error:
        if shard.count == 1:
            raise
        raise InputError(f"shard {shard} on {socket.gethostname()}: {error}") from None


def _open(batch: Batch, order: Order) -> tuple[Batch, Progress]:
    if not order.dry_run:
        batch = batch.open()
    elif order.ray:  # its workers prove by the header that they see the same folder
        batch.folder.create(batch.seed, batch.model)
    else:
        batch.folder.check_writable()
    progress = Progress(batch, sum(1 for _ in batch.unfinished(order.shard)))
    if progress.total and order.seed is None and not order.dry_run:
        log.info("Seed %d.", batch.seed)
    return batch, progress


def _alone(batch: Batch, order: Order, faults: Faults) -> tuple[Batch, Progress]:
    from emu_gen.batch import alone

    options = alone.on_own_card(order.options, order.shard)
    largest = alone.check(batch, order.shard, options, faults)
    batch, progress = _open(batch, order)
    if progress.total and not order.dry_run:
        alone.run(batch, order.shard, options, largest, order.metadata, progress)
    return batch, progress


def _on_ray(batch: Batch, order: Order, address: str) -> tuple[Batch, Progress]:
    options = ray_setup.with_absolute_paths(order.options)
    # Ray prints its news of lost workers to standard output, which is for the result.
    with redirect_stdout(sys.stderr), ray_setup.connected(address, options, order.workers):
        from emu_gen.batch.cluster import Cluster

        batch, progress = _open(batch, order)
        most = max(progress.total, 1)
        with closing(Cluster(batch, options, order.metadata, order.workers, most)) as cluster:
            cluster.check(order.source)
            if progress.total and not order.dry_run:
                cluster.run(progress)
    return batch, progress
