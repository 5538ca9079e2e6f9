"""A batch, or one shard of it, in this process."""

from dataclasses import replace

import torch

from emu_gen.batch.batch import Batch
from emu_gen.batch.checks import check_rows, first_requests
from emu_gen.batch.progress import BatchProgress
from emu_gen.batch.shards import BatchShard
from emu_gen.batch.worker import BatchWorker, load_pipeline
from emu_gen.io.signals import deferring_interrupts
from emu_gen.options import ModelOptions
from emu_gen.request import Request
from emu_gen.tables.rows import RowErrors


def on_own_gpu(options: ModelOptions, shard: BatchShard) -> ModelOptions:
    """Shards on one machine each take their own GPUs, unless the launcher has hidden the others."""
    if not shard.local_rank or options.device not in (None, "cuda"):
        return options
    group = options.tensor_parallel or 1
    groups = torch.cuda.device_count() // group
    if groups < 2:
        return options
    return replace(options, device=f"cuda:{shard.local_rank % groups * group}")


def check(
    batch: Batch, shard: BatchShard, options: ModelOptions, errors: RowErrors
) -> list[Request]:
    """Checks the other shards' rows too, so that a bad file stops every shard.

    Decoding a reference is slow, so rows with references are checked only by their own shard.
    """
    own = {item.row.index for item in batch.unfinished(shard) if item.row.request.images}
    rows = [row for row in batch.selected_rows if not row.request.images or row.index in own]
    return check_rows(options, rows, batch.folder.layout, errors).largest_requests()


def run(
    batch: Batch,
    shard: BatchShard,
    options: ModelOptions,
    largest: list[Request],
    progress: BatchProgress,
) -> None:
    requests = first_requests(batch.unfinished(shard), options) + largest
    pipeline, sets = load_pipeline(options, requests, batch.adapters(shard))
    with pipeline, progress.showing():
        worker, items = BatchWorker(pipeline, sets, batch.folder), batch.unfinished(shard)
        try:
            while worker.fill(items):
                with deferring_interrupts():  # so that no finished picture is lost unsaved
                    for outcome in worker.step():
                        progress.add(*outcome)
        finally:
            with deferring_interrupts():
                worker.stop()
