"""Which jobs run, where in the KV cache they live, and what the next pass holds. No tensors.

A running job can be preempted at any time: it gives up its cache and waits. Its noise is keyed by
position, so it goes on with the same tokens once it has fed the known ones again as prefill.

Each job belongs to a group, such as the answers of one HTTP request, and groups take turns:

- The first job of each group comes before the second of any.
- If a group has nothing running and no room, the group that runs the most jobs has one preempted.
- Failing that, a job gives way that has just finished a picture, or has written a long text.

A pass runs under one set of adapters, so the sets of the running jobs take turns too. The jobs of
the other sets keep their cache meanwhile.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from emu_gen.engine.job import Job
from emu_gen.engine.work import Work
from emu_gen.stream.grammar import Phase

FIRST_SLOT = 1  # slot 0 takes the padding rows
TEXT_TURN = 1024  # tokens of text that count as one picture
ADAPTER_TURN = 32  # passes. A switch copies every matrix of an adapter, so it must be rare.


class CacheCopy(NamedTuple):
    source: int
    target: int
    length: int


class _CachedPrompts(NamedTuple):
    """What a finished job left in the cache."""

    prompts: tuple[tuple[int, ...], ...]
    adapters: Hashable
    slots: list[range]  # of each branch's shared tokens


class _TurnStart(NamedTuple):
    """How long an answer was when its job started, or finished its last picture."""

    images: int
    tokens: int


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
        self._groups: dict[Job, Hashable] = {}
        self._turn_starts: dict[Job, _TurnStart] = {}  # of the running jobs
        # The running jobs' sets of adapters. The first has the turn, and has had it for `_passes`.
        self._sets: list[Hashable] = []
        self._passes = 0

    @property
    def active(self) -> list[Job]:
        """The running jobs whose adapters have the turn."""
        return [job for job in self.running if job.spec.adapters in self._sets[:1]]

    @property
    def slots_needed(self) -> int:
        return max((slots.stop for slots in _slots_of(self.running)), default=FIRST_SLOT)

    def add(self, job: Job, group: Hashable = None) -> None:
        self._groups[job] = group
        self.waiting.append(job)

    def admit(self, most: int) -> None:
        """Starts the waiting jobs that have room, until `most` are running."""
        for job in [job for job in self.running if job.needs_more_cache and not job.done]:
            # Between its pictures, a story lets those of its own group that lack cache go first.
            gives_way = any(self._same_group(job, other) for other in self._blockers)
            if gives_way or not self._reserve(job):
                self.preempt(job, to_front=False)
        had_turn, a_group_waits = self._end_turns(), False
        for job, jobs_ahead in self._queue():
            if jobs_ahead and a_group_waits:
                break
            started = self._start(job, most)
            while not started and not jobs_ahead and self._make_room(had_turn):
                started = self._start(job, most)
            if started:
                continue
            a_group_waits |= not jobs_ahead
            # Smaller jobs may overtake one that has no cache, but only while it would have had to
            # wait anyway. Otherwise a steady stream of them would starve it.
            if len(self.running) >= most or (
                self._blockers.setdefault(job, set(self.running)).isdisjoint(self.running)
            ):
                break
        self._share_prompts()
        self._choose_adapters()

    def _choose_adapters(self) -> None:
        wanted: list[Hashable] = [job.spec.adapters for job in self.running]
        sets = [one for one in dict.fromkeys([*self._sets, *wanted]) if one in wanted]
        if sets[:1] == self._sets[:1] and self._passes >= ADAPTER_TURN:
            sets = sets[1:] + sets[:1]
        self._passes = self._passes + 1 if sets[:1] == self._sets[:1] else 1
        self._sets = sets

    def _queue(self) -> list[tuple[Job, int]]:
        """The next batch of waiting jobs in turn, each with how many of its group are ahead of it.

        Looking further would cost every pass a search of the cache for each job of a long queue.
        """
        counts, queue = self._running_by_group(), []
        for job in self.waiting:
            queue.append((job, counts[group := self._groups[job]]))
            counts[group] += 1
        return sorted(queue, key=lambda entry: entry[1])[: self.max_jobs]

    def _running_by_group(self) -> Counter[Hashable]:
        return Counter(self._groups[job] for job in self.running)

    def _same_group(self, job: Job, other: Job) -> bool:
        return self._groups[job] == self._groups[other]

    def _end_turns(self) -> list[Job]:
        """The running jobs that finished a picture in the last pass, or are in a long text."""
        ended = []
        for job in self.running:
            answer, start = job.answer, self._turn_starts[job]
            if answer.images > start.images:
                self._begin_turn(job)
                ended.append(job)
            elif answer.grammar.phase is Phase.TEXT:
                ended += [job] if len(answer.tokens) - start.tokens >= TEXT_TURN else []
        return ended

    def _begin_turn(self, job: Job) -> None:
        self._turn_starts[job] = _TurnStart(job.answer.images, len(job.answer.tokens))

    def _make_room(self, had_turn: list[Job]) -> bool:
        """Preempts one job for a group that has none running. Returns whether any could be."""
        counts = self._running_by_group()
        if len(counts) < len(self.running):
            self.preempt(max(reversed(self.running), key=lambda job: counts[self._groups[job]]))
            return True
        job = next((job for job in had_turn if job in self.running), None)
        if job is not None:
            self.preempt(job, to_front=False)
        return job is not None

    def _start(self, job: Job, most: int) -> bool:
        if len(self.running) >= most or not self._reserve(job):
            return False
        self.waiting.remove(job)
        self._blockers.pop(job, None)
        self.running.append(job)
        self._begin_turn(job)
        return True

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
        self._groups.pop(job, None)

    def _stop(self, job: Job) -> None:
        self.running.remove(job)
        del self._turn_starts[job]
        self.copies = [(other, copy) for other, copy in self.copies if other is not job]
        if not any(self._same_group(job, other) for other in self.running):
            # The group has had its turn, so its other jobs go to the end of the queue.
            self.waiting.sort(key=lambda other: self._same_group(job, other))
        for blockers in self._blockers.values():
            blockers.discard(job)
        for branch in job.branches:
            branch.cached, branch.slots = 0, range(0)

    def forget_finished_jobs(self) -> None:
        """Call it when the cache shrinks, since what they left there may be gone."""
        self._left_behind.clear()

    def _prompt_source(self, job: Job) -> Job:
        """The job that prefills these prompts for all that have them."""
        wanted = job.spec.prompts, job.spec.adapters
        same = [one for one in self.running if (one.spec.prompts, one.spec.adapters) == wanted]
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
        """Every active job that can sample does, and one chunk of the others' prefill joins in."""
        jobs = [job for job in self.active if not job.done]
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
    slots = [branch.slots[: branch.shared] for branch in job.branches]
    return _CachedPrompts(job.spec.prompts, job.spec.adapters, slots)


def _overlap(some: list[range], others: list[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in some for b in others)
