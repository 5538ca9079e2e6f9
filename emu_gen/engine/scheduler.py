"""Which jobs run, where in the KV cache they live, and what the next pass holds. No tensors.

A running job can be preempted at any time: it gives up its cache and waits. Its noise is keyed by
position, so it goes on with the same tokens once it has fed the known ones again as prefill.
"""

from collections.abc import Iterable
from typing import NamedTuple

from emu_gen.engine.job import Job
from emu_gen.engine.work import Work

FIRST_SLOT = 1  # slot 0 takes the padding rows


class CacheCopy(NamedTuple):
    source: int
    target: int
    length: int


class _CachedPrompts(NamedTuple):
    """What a finished job left in the cache."""

    prompts: tuple[tuple[int, ...], ...]
    slots: list[range]  # of each branch's shared tokens


class Scheduler:
    def __init__(self, max_slots: int, max_jobs: int, prefill_chunk: int) -> None:
        self.max_slots, self.max_jobs, self.prefill_chunk = max_slots, max_jobs, prefill_chunk
        self.waiting: list[Job] = []
        self.running: list[Job] = []
        # Copies within the cache that have to be made, in order, before the next pass.
        self.copies: list[tuple[Job, CacheCopy]] = []
        # For each waiting job, the jobs that were running when it first found no room.
        self._blockers: dict[Job, set[Job]] = {}
        self._left_behind: list[_CachedPrompts] = []

    @property
    def slots_needed(self) -> int:
        return max((slots.stop for slots in _slots_of(self.running)), default=FIRST_SLOT)

    def admit(self, most: int) -> None:
        """Starts the waiting jobs that have room, until `most` are running."""
        for job in [job for job in self.running if job.needs_more_cache and not job.done]:
            # Between its pictures, a story lets the jobs that are waiting go first.
            if self._blockers or not self._reserve(job):
                self.preempt(job, to_front=False)
        for job in list(self.waiting):
            if len(self.running) >= most:
                break
            if self._reserve(job):
                self.waiting.remove(job)
                self._blockers.pop(job, None)
                self.running.append(job)
            # Smaller jobs may overtake one that has no room, but only while it would have had to
            # wait anyway. Otherwise a steady stream of them would starve it.
            elif self._blockers.setdefault(job, set(self.running)).isdisjoint(self.running):
                break
        self._share_prompts()

    def _reserve(self, job: Job) -> bool:
        """Finds slots for each branch up to the end of the job's next picture."""
        length = job.next_reservation()
        taken = _slots_of(other for other in self.running if other is not job)
        found: list[range] = []
        for index, size in enumerate(job.spec.lengths.slots(length)):
            # The later branches of a running job are still to be moved, so they must stay intact.
            unmoved = [branch.slots for branch in job.branches[index + 1 :]]
            if (slots := self._first_gap(size, taken + found + unmoved)) is None:
                return False
            found.append(slots)
        job.reserved = length
        for branch, slots in zip(job.branches, found, strict=True):
            if branch.cached and slots.start != branch.slots.start:
                self.copies.append((job, CacheCopy(branch.slots.start, slots.start, branch.cached)))
            branch.slots = slots
        if _prompts_of(job) in self._left_behind:  # as with `-n`, so they need no prefill
            for branch in job.branches:
                branch.cached = max(branch.cached, branch.shared)
        self._left_behind = [old for old in self._left_behind if not _overlap(old.slots, found)]
        return True

    def _first_gap(self, size: int, taken: list[range]) -> range | None:
        start = FIRST_SLOT
        for slots in sorted(filter(None, taken), key=lambda slots: slots.start):
            if slots.start - start >= size:
                break
            start = max(start, slots.stop)
        return range(start, start + size) if start + size <= self.max_slots else None

    def preempt(self, job: Job, to_front: bool = True) -> None:
        self._stop(job)
        self.waiting.insert(0 if to_front else len(self.waiting), job)

    def remove(self, job: Job) -> None:
        self._blockers.pop(job, None)
        if job in self.waiting:
            self.waiting.remove(job)
        elif job in self.running:
            if job.has_prompts_cached:
                self._left_behind.append(_prompts_of(job))
            self._stop(job)

    def _stop(self, job: Job) -> None:
        self.running.remove(job)
        for blockers in self._blockers.values():
            blockers.discard(job)
        for branch in job.branches:
            branch.cached, branch.slots = 0, range(0)

    def forget_finished_jobs(self) -> None:
        """Call it when the cache shrinks, since what they left there may be gone."""
        self._left_behind.clear()

    def _prompt_source(self, job: Job) -> Job:
        """The job that prefills these prompts for all that have them."""
        same = [other for other in self.running if other.spec.prompts == job.spec.prompts]
        return max(same, key=lambda other: other.has_prompts_cached)

    def _share_prompts(self) -> None:
        for job in self.running:
            if (
                job.has_prompts_cached
                or not (source := self._prompt_source(job)).has_prompts_cached
            ):
                continue
            for theirs, branch in zip(source.branches, job.branches, strict=True):
                copy = CacheCopy(theirs.slots.start, branch.slots.start, branch.shared)
                self.copies.append((job, copy))
                branch.cached = branch.shared

    def next_pass(self) -> dict[Job, Work]:
        """Every job that can sample does, and one chunk of the others' prefill joins them."""
        jobs = [job for job in self.running if not job.done]
        ready = [job for job in jobs if job.prefilled]
        works = {job: job.next_work(len(ready)) for job in ready}
        left = self.prefill_chunk
        for job in jobs:
            waits_for_copy = not job.has_prompts_cached and self._prompt_source(job) is not job
            if left > 0 and job not in works and not waits_for_copy:
                works[job] = job.prefill(left)
                left -= sum(len(feed.tokens) for feed in works[job].feeds)
        return works


def _slots_of(jobs: Iterable[Job]) -> list[range]:
    return [branch.slots for job in jobs for branch in job.branches]


def _prompts_of(job: Job) -> _CachedPrompts:
    return _CachedPrompts(job.spec.prompts, [b.slots[: b.shared] for b in job.branches])


def _overlap(some: list[range], others: list[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in some for b in others)
