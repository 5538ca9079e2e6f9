"""A batch on Ray. The driver deals out items; each worker has a model, and writes what it makes."""

import contextlib
import logging
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ray

from emu_gen.batch.actor import Actor, Reply
from emu_gen.batch.batch import Batch
from emu_gen.batch.dealer import ATTEMPTS, Dealer, Hand
from emu_gen.batch.progress import Progress
from emu_gen.batch.ray_setup import plan_crew
from emu_gen.batch.survey import Survey, first_requests
from emu_gen.errors import EmuError, InputError
from emu_gen.options import ModelOptions
from emu_gen.request import Request

log = logging.getLogger("emu_gen")

START_SECONDS = 600  # for Ray to place a worker, and for its checks
_GRACE_SECONDS = 3  # for the others to report, once one worker has found a fault


@dataclass(eq=False)
class _Member:
    actor: Any
    node: str = "a node"
    doing: str = ""  # the method that it is running
    since: float = 0.0
    room: int = 0  # requests that it is kept supplied with, once it has loaded
    hand: Hand = field(default_factory=dict)


class Cluster:
    def __init__(
        self, batch: Batch, options: ModelOptions, metadata: bool, workers: int | None, most: int
    ) -> None:
        """`most` is the number of items, beyond which more workers would load for nothing."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        crew = plan_crew(nodes, options, workers)
        self._batch, self._metadata = batch, metadata
        self._options = replace(options, device="cuda" if crew.gpus else "cpu")
        self._class = ray.remote(num_cpus=crew.cpus, num_gpus=crew.gpus)(Actor)
        self._calls: dict[Any, _Member] = {}
        self._members: list[_Member] = []
        named = {Path(str(one)) for row in batch.rows for one in row.request.images}
        self._references = ray.put(sorted(named))
        self._requests: list[Request] = []
        for _ in range(min(crew.workers, most)):
            self._hire()
        # Workers lost since the last item was finished, and how many may be.
        self._losses, self._patience = 0, ATTEMPTS * (len(self._members) + 1)

    def _hire(self) -> _Member:
        folder = replace(self._batch.folder, output=self._batch.folder.output.absolute())
        self._members.append(_Member(self._class.remote(folder, self._options, self._metadata)))
        return self._members[-1]

    def _call(self, member: _Member, method: str, *arguments: Any) -> None:
        member.doing, member.since = method, time.monotonic()
        self._calls[member.actor.call.remote(method, *arguments)] = member

    def _next_reply(self, seconds: float) -> tuple[_Member, Reply] | None:
        """A worker that died replies with an error too."""
        ready, _ = ray.wait(list(self._calls), timeout=max(seconds, 0))
        if not ready:
            return None
        member = self._calls.pop(ready[0])
        try:
            reply = ray.get(ready[0])
        except ray.exceptions.RayError as error:
            reply = Reply(member.node, error=EmuError(_cause_of_loss(error)))
        member.node = reply.node
        for level, note in reply.notes:
            log.log(level, "%s", note)
        return member, reply

    def _gather(self) -> list[Any]:
        """Every worker's value. Raises one error, which names each fault once with its nodes."""
        found, faults = [], list[Reply]()
        deadline = time.monotonic() + START_SECONDS
        while self._calls and (answer := self._next_reply(deadline - time.monotonic())):
            if answer[1].error is None:
                found.append(answer[1].value)
            else:
                faults.append(answer[1])
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if faults:
            raise _as_one(faults)
        if self._calls:
            raise EmuError(
                f"{len(self._calls)} of {len(self._members)} workers did not start in "
                f"{START_SECONDS} s. If other jobs hold their GPUs, lower --workers."
            )
        return found

    def check(self, source: Path) -> None:
        """No worker loads weights until all have passed."""
        count = len(self._members)
        log.info("Checking on %d worker%s.", count, "" if count == 1 else "s")
        for number, member in enumerate(self._members):
            self._call(member, "check", source, self._references, self._batch.rows[number::count])
        surveys: list[Survey] = self._gather()
        for survey in surveys[1:]:
            surveys[0].merge(survey)
        largest = surveys[0].conclude()
        self._requests = first_requests(self._batch.unfinished(), self._options) + largest
        self._source = source

    def run(self, progress: Progress) -> None:
        dealer = Dealer(self._batch.unfinished(), self._batch.folder, progress.add)
        # With few items, the first worker to load must not take them all.
        parts = next(self._batch.items()).parts
        share = -(-progress.total // len(self._members)) * parts
        for member in self._members:
            self._call(member, "load", self._requests)
        with progress.showing():
            while dealer.has_more or any(member.hand for member in self._members):
                if answer := self._next_reply(5):
                    member, reply = answer
                    if reply.error is not None:
                        self._lose(member, reply, dealer)
                    else:
                        self._heard(member, reply.value, share, progress)
                self._give_up_waiting(dealer)
                for member in self._members:
                    if not member.doing:
                        dealt = dealer.deal(member.hand, member.room)
                        if member.hand:
                            self._call(member, "advance", dealt)

    def _heard(self, member: _Member, value: Any, share: int, progress: Progress) -> None:
        done, member.doing = member.doing, ""
        if done == "check":  # it replaces one that was lost
            self._call(member, "load", self._requests)
        elif done == "load":
            member.room = min(value, share)
        else:
            for name, failure in value:
                del member.hand[name]
                progress.add(name, failure)
            self._losses = 0

    def _lose(self, member: _Member, reply: Reply, dealer: Dealer) -> None:
        """No replacement where it would fare no better: loading takes minutes each time."""
        self._losses += 1
        ray.kill(member.actor)
        self._members.remove(member)
        dealer.take_back(member.hand, str(reply.error))
        was_sound = member.room and not isinstance(reply.error, InputError)
        if was_sound and self._losses <= self._patience and dealer.has_more:
            self._call(self._hire(), "check", self._source, self._references, [])
        if not self._members and dealer.has_more:
            raise _as_one([reply])
        log.warning("A worker on %s is lost, and others take over: %s", reply.node, reply.error)

    def _give_up_waiting(self, dealer: Dealer) -> None:
        """A replacement waits for a place for as long as any other worker carries on."""
        overdue = time.monotonic() - START_SECONDS
        if dealer.has_more and all(m.doing == "check" and m.since < overdue for m in self._members):
            raise EmuError("all workers are lost. The same command resumes the batch.")

    def close(self) -> None:
        """Idle workers get a moment to end their tensor-parallel ranks in good order."""
        with contextlib.suppress(ray.exceptions.RayError):
            idle = [member for member in self._members if member.room and not member.doing]
            if calls := [member.actor.call.remote("close") for member in idle]:
                ray.wait(calls, num_returns=len(calls), timeout=_GRACE_SECONDS)
            for member in self._members:
                ray.kill(member.actor)


def _cause_of_loss(error: Exception) -> str:
    if isinstance(error, ray.exceptions.RayTaskError):
        return f"{type(error.cause).__name__}: {error.cause}".split("\n")[0]
    if "ModuleNotFoundError" in str(error):
        return "a worker cannot import emu-gen. Install the same release on every node."
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "Ray ended it, as the node ran out of memory"
    return "its process died, or its node went away"


def _as_one(faults: list[Reply]) -> EmuError:
    nodes: dict[str, set[str]] = {}
    for reply in faults:
        nodes.setdefault(str(reply.error), set()).add(reply.node)
    lines = []
    for cause, names in nodes.items():
        more = f" and {len(names) - 3} more nodes" if len(names) > 3 else ""
        lines.append(f"on {', '.join(sorted(names)[:3])}{more}: {cause}")
    is_input = all(isinstance(reply.error, InputError) for reply in faults)
    return (InputError if is_input else EmuError)("\n".join(lines))
