"""The Ray driver. Each worker checks, loads, and then advances until no item is left."""

import logging
import math
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import cast

import ray

from emu_gen.batch.batch import Batch
from emu_gen.batch.checks import CheckedRows
from emu_gen.batch.cluster.actor import ActorReply
from emu_gen.batch.cluster.connection import hub_environment, plan_workers
from emu_gen.batch.cluster.pool import WorkerPool
from emu_gen.batch.cluster.work_queue import ATTEMPTS, WorkQueue
from emu_gen.batch.progress import BatchProgress
from emu_gen.batch.rows import PromptRow
from emu_gen.errors import EmuError, InputError
from emu_gen.messages import as_flag
from emu_gen.options import ModelOptions
from emu_gen.request import Request

log = logging.getLogger("emu_gen")

_START_SECONDS = 600  # for Ray to place a worker, and for its checks
_GRACE_SECONDS = 3  # to wait for the other workers after an error


def make_pool(
    batch: Batch, source: Path | str, options: ModelOptions, workers: int | None
) -> WorkerPool:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    resources = plan_workers(nodes, options, workers)
    options = replace(options, device="cuda" if resources.gpus else "cpu")
    folder = replace(batch.folder, output=batch.folder.output.absolute())
    inputs = ray.put(sorted({path for row in batch.selected_rows for path in row.files}))
    return WorkerPool(resources, folder, source, inputs, options, hub_environment())


def check(pool: WorkerPool, rows: list[PromptRow], count: int) -> list[Request]:
    """Starts `count` workers, and has each check a share of the rows. Returns the largest."""
    log.info("Checking on %d worker%s.", count, "" if count == 1 else "s")
    for number in range(count):
        pool.call(pool.start(), "check", rows[number::count])
    replies: list[ActorReply] = []
    deadline = time.monotonic() + _START_SECONDS
    while len(replies) < count and (answer := pool.next_reply(deadline - time.monotonic())):
        _, reply = answer
        replies.append(reply)
        if reply.error is not None:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    if failed := [reply for reply in replies if reply.error is not None]:
        raise _combined_error(failed)
    if len(replies) < count:
        raise EmuError(
            f"{count - len(replies)} of {count} workers did not start in {_START_SECONDS} s. "
            "If other jobs hold their GPUs, lower --workers."
        )
    checked: CheckedRows = replies[0].value
    for reply in replies[1:]:
        checked.merge(reply.value)
    return checked.largest_requests()


def run(pool: WorkerPool, batch: Batch, requests: list[Request], progress: BatchProgress) -> None:
    """`requests` are those to load the model for."""
    workers, adapters = pool.workers, batch.adapters()
    queue = WorkQueue(batch.unfinished(), batch.folder, progress.add)
    # With few items, the first worker to load must not take them all.
    share = math.ceil(progress.total / len(workers)) * next(batch.items()).parts
    # Replacing stops after this many losses in a row, because each load takes minutes.
    losses, max_losses = 0, ATTEMPTS * (len(workers) + 1)
    for worker in workers:
        pool.call(worker, "load", requests, adapters)
    while queue.has_more or any(worker.assigned for worker in workers):
        if (answer := pool.next_reply(_START_SECONDS)) is None:
            if all(worker.running == "check" for worker in workers):  # none has been placed
                raise EmuError("all workers are lost. The same command resumes the batch.")
            continue
        worker, reply = answer
        if reply.error is not None:
            batch.folder.check_present()
            losses += 1
            pool.remove(worker)
            cause = reply.error.message.render(as_flag)
            queue.requeue(worker.assigned, cause)
            has_worked = worker.capacity and not isinstance(reply.error, InputError)
            if has_worked and losses <= max_losses and queue.has_more:
                pool.call(pool.start(), "check", [])
            if not workers and queue.has_more:
                raise _combined_error([reply])
            log.warning("A worker on %s is lost: %s", reply.node, cause)
        elif reply.method == "check":  # a replacement
            pool.call(worker, "load", requests, adapters)
        elif reply.method == "load":
            worker.capacity = min(reply.value, share)
        else:
            for name, failure in reply.value:
                del worker.assigned[name]
                progress.add(name, failure)
                losses = 0
        for idle in (one for one in workers if one.running is None):
            added = queue.assign(idle.assigned, idle.capacity)
            if idle.assigned:
                pool.call(idle, "advance", added)


def _combined_error(replies: list[ActorReply]) -> EmuError:
    """Names each cause once, with the nodes that reported it."""
    nodes: dict[str, set[str]] = defaultdict(set)
    for reply in replies:
        nodes[cast(EmuError, reply.error).message.render(as_flag)].add(reply.node)
    lines = []
    for cause, names in nodes.items():
        more = f" and {len(names) - 3} more nodes" if len(names) > 3 else ""
        lines.append(f"on {', '.join(sorted(names)[:3])}{more}: {cause}")
    is_input = all(isinstance(reply.error, InputError) for reply in replies)
    return (InputError if is_input else EmuError)("\n".join(lines))
