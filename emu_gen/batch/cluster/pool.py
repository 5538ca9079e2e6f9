"""The Ray actors of a batch, each with at most one call in progress."""

import contextlib
import logging
from dataclasses import dataclass, field
from typing import Any

import ray

from emu_gen.batch.cluster.actor import ActorReply, BatchActor
from emu_gen.batch.cluster.connection import WorkerResources
from emu_gen.batch.layouts import BatchItem
from emu_gen.errors import EmuError

log = logging.getLogger("emu_gen")

_CLOSE_SECONDS = 15  # Slurm kills a job 30 s after its SIGTERM


@dataclass(eq=False)
class RemoteWorker:
    actor: Any
    node: str = "a node"
    running: str | None = None  # the method whose reply is awaited
    capacity: int = 0  # the requests to keep it supplied with; 0 until it has loaded the model
    assigned: dict[str, BatchItem] = field(default_factory=dict)


class WorkerPool:
    def __init__(self, resources: WorkerResources, *arguments: Any) -> None:
        """`arguments` are those of each `BatchActor`."""
        self.size = resources.workers  # the most to start
        self.workers: list[RemoteWorker] = []
        self._class = ray.remote(num_cpus=resources.cpus, num_gpus=resources.gpus)(BatchActor)
        self._arguments = arguments
        self._calls: dict[Any, RemoteWorker] = {}

    def start(self) -> RemoteWorker:
        self.workers.append(RemoteWorker(self._class.remote(*self._arguments)))
        return self.workers[-1]

    def call(self, worker: RemoteWorker, method: str, *arguments: Any) -> None:
        worker.running = method
        self._calls[worker.actor.call.remote(method, *arguments)] = worker

    def next_reply(self, seconds: float) -> tuple[RemoteWorker, ActorReply] | None:
        """None after a timeout. A worker's death becomes a reply with an error."""
        ready, _ = ray.wait(list(self._calls), timeout=max(seconds, 0))
        if not ready:
            return None
        worker = self._calls.pop(ready[0])
        try:
            reply = ray.get(ready[0])
        except ray.exceptions.RayError as error:
            reply = ActorReply(worker.node, worker.running, error=EmuError(_cause_of_loss(error)))
        worker.node, worker.running = reply.node, None
        for level, note in reply.notes:
            log.log(level, note)
        return worker, reply

    def remove(self, worker: RemoteWorker) -> None:
        self.workers.remove(worker)
        ray.kill(worker.actor)

    def close(self) -> None:
        """Workers get a moment to save their tokens and end their tensor-parallel ranks."""
        with contextlib.suppress(ray.exceptions.RayError):
            if calls := [one.actor.call.remote("close") for one in self.workers if one.capacity]:
                ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_SECONDS)
            while self.workers:
                self.remove(self.workers[-1])


def _cause_of_loss(error: Exception) -> str:
    if isinstance(error, ray.exceptions.RayTaskError):
        return f"{type(error.cause).__name__}: {error.cause}".split("\n")[0]
    if "ModuleNotFoundError" in str(error):
        return "a worker cannot import emu-gen. Install the same release on every node."
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "Ray ended it, as the node ran out of memory"
    return "its process died, or its node went away"
