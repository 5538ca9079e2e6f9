"""The Ray driver: it starts the workers, keeps them supplied, and replaces those that are lost."""

import contextlib
import logging
import math
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ray

from emu_gen.batch.batch import Batch
from emu_gen.batch.checks import CheckedRows, first_requests
from emu_gen.batch.cluster.actor import ActorReply, BatchActor
from emu_gen.batch.cluster.connection import hub_environment, plan_workers
from emu_gen.batch.cluster.work_queue import ATTEMPTS, WorkQueue
from emu_gen.batch.layouts import BatchItem
from emu_gen.batch.progress import BatchProgress
from emu_gen.errors import EmuError, InputError
from emu_gen.options import ModelOptions
from emu_gen.request import Request

log = logging.getLogger("emu_gen")

START_SECONDS = 600  # for Ray to place a worker, and for its checks
_GRACE_SECONDS = 3  # to wait for the other workers after an error
_CLOSE_SECONDS = 15  # Slurm kills a job 30 s after its SIGTERM


@dataclass(eq=False)
class _RemoteWorker:
    actor: Any
    node: str = "a node"
    running: str | None = None  # the method whose reply is awaited
    capacity: int = 0  # the requests to keep it supplied with; 0 until it has loaded the model
    assigned: dict[str, BatchItem] = field(default_factory=dict)


class RayDriver:
    def __init__(
        self,
        batch: Batch,
        progress: BatchProgress,
        options: ModelOptions,
        metadata: bool,
        workers: int | None,
    ) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        resources = plan_workers(nodes, options, workers)
        self._batch, self._progress = batch, progress
        self._options = replace(options, device="cuda" if resources.gpus else "cpu")
        self._actor_class = ray.remote(num_cpus=resources.cpus, num_gpus=resources.gpus)(BatchActor)
        folder = replace(batch.folder, output=batch.folder.output.absolute())
        self._actor_arguments = folder, self._options, metadata, hub_environment()
        references = {path for row in batch.selected_rows for path in row.files}
        self._references = ray.put(sorted(references))
        self._calls: dict[Any, _RemoteWorker] = {}
        self._workers: list[_RemoteWorker] = []
        for _ in range(min(resources.workers, max(progress.total, 1))):
            self._start_worker()

    def _start_worker(self) -> _RemoteWorker:
        self._workers.append(_RemoteWorker(self._actor_class.remote(*self._actor_arguments)))
        return self._workers[-1]

    def _call(self, worker: _RemoteWorker, method: str, *arguments: Any) -> None:
        worker.running = method
        self._calls[worker.actor.call.remote(method, *arguments)] = worker

    def _next_reply(self, seconds: float) -> tuple[_RemoteWorker, ActorReply] | None:
        """None after a timeout. A worker's death becomes a reply with an error."""
        ready, _ = ray.wait(list(self._calls), timeout=max(seconds, 0))
        if not ready:
            return None
        worker = self._calls.pop(ready[0])
        try:
            reply = ray.get(ready[0])
        except ray.exceptions.RayError as error:
            reply = ActorReply(worker.node, error=EmuError(_cause_of_loss(error)))
        worker.node = reply.node
        for level, note in reply.notes:
            log.log(level, "%s", note)
        return worker, reply

    def check(self, source: Path | str) -> list[Request]:
        """Runs the checks on every worker. Returns the requests to load the model for."""
        count = len(self._workers)
        log.info("Checking on %d worker%s.", count, "" if count == 1 else "s")
        rows = self._batch.selected_rows
        for number, worker in enumerate(self._workers):
            self._call(worker, "check", source, self._references, rows[number::count])
        replies: list[ActorReply] = []
        deadline = time.monotonic() + START_SECONDS
        while self._calls and (answer := self._next_reply(deadline - time.monotonic())):
            replies.append(answer[1])
            if answer[1].error is not None:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if failed := [reply for reply in replies if reply.error is not None]:
            raise _combined_error(failed)
        if self._calls:
            raise EmuError(
                f"{len(self._calls)} of {count} workers did not start in {START_SECONDS} s. "
                "If other jobs hold their GPUs, lower --workers."
            )
        checked: CheckedRows = replies[0].value
        for reply in replies[1:]:
            checked.merge(reply.value)
        return first_requests(self._batch.unfinished(), self._options) + checked.largest_requests()

    def run(self, source: Path | str, requests: list[Request]) -> None:
        workers, progress = self._workers, self._progress
        queue = WorkQueue(self._batch.unfinished(), self._batch.folder, progress.add)
        # With few items, the first worker to load must not take them all.
        share = math.ceil(progress.total / len(workers)) * next(self._batch.items()).parts
        # Replacing stops after this many losses in a row, because each load takes minutes.
        losses, max_losses = 0, ATTEMPTS * (len(workers) + 1)
        for worker in workers:
            self._call(worker, "load", requests)
        while queue.has_more or any(worker.assigned for worker in workers):
            if (answer := self._next_reply(START_SECONDS)) is None:
                if all(worker.running == "check" for worker in workers):  # none has been placed
                    raise EmuError("all workers are lost. The same command resumes the batch.")
                continue
            worker, reply = answer
            method, worker.running = worker.running, None
            if reply.error is not None:
                self._batch.folder.check_present()
                losses += 1
                self._drop(worker, reply, queue)
                has_worked = worker.capacity and not isinstance(reply.error, InputError)
                if has_worked and losses <= max_losses and queue.has_more:
                    self._call(self._start_worker(), "check", source, self._references, [])
                if not workers and queue.has_more:
                    raise _combined_error([reply])
                log.warning("A worker on %s is lost: %s", reply.node, reply.error)
            elif method == "check":  # a replacement
                self._call(worker, "load", requests)
            elif method == "load":
                worker.capacity = min(reply.value, share)
            else:
                for name, failure in reply.value:
                    del worker.assigned[name]
                    progress.add(name, failure)
                    losses = 0
            self._supply_idle_workers(queue)

    def _supply_idle_workers(self, queue: WorkQueue) -> None:
        for worker in self._workers:
            if worker.running is None:
                added = queue.assign(worker.assigned, worker.capacity)
                if worker.assigned:
                    self._call(worker, "advance", added)

    def _drop(self, worker: _RemoteWorker, reply: ActorReply, queue: WorkQueue) -> None:
        ray.kill(worker.actor)
        self._workers.remove(worker)
        queue.requeue(worker.assigned, str(reply.error))

    def close(self) -> None:
        """Workers get a moment to save their tokens and end their tensor-parallel ranks."""
        with contextlib.suppress(ray.exceptions.RayError):
            loaded = [worker for worker in self._workers if worker.capacity]
            if calls := [worker.actor.call.remote("close") for worker in loaded]:
                ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_SECONDS)
            while self._workers:
                ray.kill(self._workers.pop().actor)


def _cause_of_loss(error: Exception) -> str:
    if isinstance(error, ray.exceptions.RayTaskError):
        return f"{type(error.cause).__name__}: {error.cause}".split("\n")[0]
    if "ModuleNotFoundError" in str(error):
        return "a worker cannot import emu-gen. Install the same release on every node."
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "Ray ended it, as the node ran out of memory"
    return "its process died, or its node went away"


def _combined_error(replies: list[ActorReply]) -> EmuError:
    """Names each cause once, with the nodes that reported it."""
    nodes: dict[str, set[str]] = {}
    for reply in replies:
        nodes.setdefault(str(reply.error), set()).add(reply.node)
    lines = []
    for cause, names in nodes.items():
        more = f" and {len(names) - 3} more nodes" if len(names) > 3 else ""
        lines.append(f"on {', '.join(sorted(names)[:3])}{more}: {cause}")
    is_input = all(isinstance(reply.error, InputError) for reply in replies)
    return (InputError if is_input else EmuError)("\n".join(lines))
