"""A batch, or one shard of it, in this process."""

from dataclasses import replace

import torch

from emu_gen.batch.batch import Batch
from emu_gen.batch.checks import inspect_model, survey_rows
from emu_gen.batch.entries import Faults
from emu_gen.batch.progress import Progress
from emu_gen.batch.shards import Shard
from emu_gen.batch.survey import first_requests
from emu_gen.batch.worker import Worker
from emu_gen.errors import InputError
from emu_gen.options import ModelOptions
from emu_gen.pipeline import Pipeline
from emu_gen.request import Request


def on_own_card(options: ModelOptions, shard: Shard) -> ModelOptions:
    """Shards on one machine each take their own GPUs, unless the launcher has hidden the others."""
    if not shard.local_rank or options.device not in (None, "cuda"):
        return options
    group = options.tensor_parallel or 1
    groups = torch.cuda.device_count() // group
    if groups < 2:
        return options
    return replace(options, device=f"cuda:{shard.local_rank % groups * group}")


def check(batch: Batch, shard: Shard, options: ModelOptions, faults: Faults) -> list[Request]:
    """Of every row, not only this shard's, so that a bad file stops all shards alike.

    Decoding a reference is slow, though, and is left to the shard that is about to use it.
    """
    try:
        model = inspect_model(options)
    except InputError as error:
        if faults:
            raise InputError(f"{faults.error()}\nAlso: {error}") from None
        raise
    own = {item.row.index for item in batch.unfinished(shard) if item.row.request.images}
    rows = (row for row in batch.rows if not row.request.images or row.index in own)
    return survey_rows(model, rows, batch.folder.layout, faults).conclude()


def run(
    batch: Batch,
    shard: Shard,
    options: ModelOptions,
    largest: list[Request],
    metadata: bool,
    progress: Progress,
) -> None:
    requests = first_requests(batch.unfinished(shard), options) + largest
    with Pipeline.load(options, requests) as pipeline, progress.showing():
        worker, items = Worker(pipeline, batch.folder, metadata), batch.unfinished(shard)
        while outcomes := worker.advance(items):
            for outcome in outcomes:
                progress.add(*outcome)
