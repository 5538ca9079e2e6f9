"""Which jobs run, where in the cache they live, and what the next pass holds. No tensors."""

from collections import deque
from typing import NamedTuple

from emu_gen.engine.job import Job, Work

FIRST_SLOT = 1  # slot 0 takes the padding rows


class Copy(NamedTuple):
    source: int
    target: int
    length: int


def _slots(job: Job) -> range:
    start = job.branches[0].start
    return range(start, start + sum(job.spec.slots(job.room)))


class Scheduler:
    """First come, first served. A job reserves all the cache it can need, so none is evicted."""

    def __init__(self, max_slots: int, max_jobs: int, prefill_chunk: int) -> None:
        self.max_slots, self.max_jobs, self.prefill_chunk = max_slots, max_jobs, prefill_chunk
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._departed: dict[int, Job] = {}  # by first slot: jobs whose prompts are still cached

    @property
    def slots_needed(self) -> int:
        return max((_slots(job).stop for job in self.running), default=FIRST_SLOT)

    def admit(self) -> None:
        while self.waiting and len(self.running) < self.max_jobs:
            job = self.waiting[0]
            sizes = job.spec.slots(job.room)
            if (start := self._first_gap(sum(sizes))) is None:
                return
            for index, branch in enumerate(job.branches):
                branch.start = start + sum(sizes[:index])
            self._inherit(job)
            self.running.append(self.waiting.popleft())

    def _first_gap(self, size: int) -> int | None:
        start = FIRST_SLOT
        for taken in sorted(map(_slots, self.running), key=lambda slots: slots.start):
            if taken.start - start >= size:
                return start
            start = taken.stop
        return start if start + size <= self.max_slots else None

    def _inherit(self, job: Job) -> None:
        """Where the last tenant had the same prompts, as with `-n`, they need no prefill."""
        mine = _slots(job)
        last = self._departed.get(mine.start)
        if last and last.spec.prompts == job.spec.prompts and _starts(last) == _starts(job):
            for branch in job.branches:
                branch.cached = branch.prefill
        self._departed = {
            start: other
            for start, other in self._departed.items()
            if start >= mine.stop or _slots(other).stop <= mine.start
        }

    def remove(self, job: Job) -> None:
        if job in self.waiting:
            self.waiting.remove(job)
        elif job in self.running:
            self.running.remove(job)
            if job.prefilled:
                self._departed[job.branches[0].start] = job

    def _twin(self, job: Job) -> Job | None:
        """The job that computes these prompts for all that have them: the furthest, then oldest."""
        same = [other for other in self.running if other.spec.prompts == job.spec.prompts]
        first = max(same, key=lambda other: other.prefilled)
        return None if first is job else first

    def share_prompts(self) -> list[Copy]:
        """The copies that stand in for prefills. The caller must make them before the next pass."""
        copies = []
        for job in self.running:
            if not job.prefilled and (twin := self._twin(job)) and twin.prefilled:
                for source, branch in zip(twin.branches, job.branches, strict=True):
                    copies.append(Copy(source.start, branch.start, branch.prefill))
                    branch.cached = branch.prefill
        return copies

    def next_pass(self) -> dict[Job, Work]:
        """Every job that can sample does, and a chunk of the others' prompts rides along."""
        ready = [job for job in self.running if job.prefilled and not job.done]
        works = {job: job.next_work(len(ready)) for job in ready}
        left = self.prefill_chunk
        for job in self.running:
            if left and not job.prefilled and not job.done and self._twin(job) is None:
                works[job] = job.prefill(left)
                left -= sum(len(feed.tokens) for feed in works[job].feeds)
        return works


def _starts(job: Job) -> list[int]:
    return [branch.start for branch in job.branches]
