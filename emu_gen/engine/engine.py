"""Continuous batching: jobs join and leave between passes."""

import time
from collections.abc import Callable

from emu_gen.engine.job import Job, JobSpec, Tally
from emu_gen.engine.runner import Runner
from emu_gen.engine.scheduler import FIRST_SLOT, Scheduler
from emu_gen.engine.window import WINDOWS, AutoWindow
from emu_gen.errors import DoesNotFitError, OutOfMemoryError
from emu_gen.model.placement import Placement
from emu_gen.stream.vocabulary import Vocabulary
from vq_decoder.memory import is_out_of_memory


def prefill_chunk(placement: Placement) -> int:
    """Enough rows to keep the arithmetic busy, and few enough not to stall the other jobs."""
    return 2048 if placement.on_gpu else 256


class Engine:
    """Not thread-safe: one thread submits, steps and cancels."""

    def __init__(
        self,
        runner: Runner,
        vocabulary: Vocabulary,
        max_slots: int,
        max_jobs: int,
        advice: Callable[[], str] = lambda: "",
    ) -> None:
        self.runner, self._vocabulary, self._advice = runner, vocabulary, advice
        self.scheduler = Scheduler(max_slots, max_jobs, prefill_chunk(runner.placement))
        self.cost = runner.cost
        self.tally = Tally()  # of all jobs, a shared pass counting once

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running)

    def room(self, spec: JobSpec) -> int:
        """The tokens that an answer may have, within the positions and the cache."""
        slots = self.scheduler.max_slots - FIRST_SLOT
        room = spec.room(self.runner.config.max_positions, slots)
        if room < spec.rules.fewest_tokens:
            raise DoesNotFitError(
                f"this request needs a cache of {sum(spec.slots(spec.rules.fewest_tokens)):,} "
                f"tokens, and memory allows {slots:,}. Use --kv-cache int8, a smaller size or "
                "fewer references."
            )
        return room

    def warm_up(self, slots: int) -> None:
        """Allocates the cache, and captures graphs for it, before the first job."""
        self.runner.reserve(min(FIRST_SLOT + slots, self.scheduler.max_slots))
        widest = AutoWindow(self.cost, codes=4096).choose(jobs=1)
        self.runner.warm_up([window for window in reversed(WINDOWS) if window <= widest])

    def submit(self, spec: JobSpec) -> Job:
        job = Job(spec, self._vocabulary, self.room(spec), self.cost)
        self.scheduler.waiting.append(job)
        return job

    def cancel(self, job: Job) -> None:
        self.scheduler.remove(job)

    def step(self) -> list[Job]:
        """One pass. Returns the jobs that it moved on; those that are `done` have left."""
        self.scheduler.admit()
        try:
            moved = self._run_pass()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            moved = [self._shed_load()]
        moved += [job for job in self.scheduler.running if job.done and job not in moved]
        for job in moved:
            if job.done:
                self.scheduler.remove(job)
        return moved

    def _run_pass(self) -> list[Job]:
        began = time.perf_counter()
        self.runner.reserve(self.scheduler.slots_needed)
        for copy in self.scheduler.share_prompts():
            self.runner.copy(*copy)
        works = self.scheduler.next_pass()
        samples = self.runner.run(list(works.values())) if works else []
        for (job, work), drawn in zip(works.items(), samples, strict=True):
            job.accept(work, drawn)
        seconds = time.perf_counter() - began
        for job, work in works.items():
            job.tally.add(work.draw is not None, seconds)
        self.tally.add(any(samples), seconds)
        return list(works)

    def _shed_load(self) -> Job:
        """A failed pass changes no job, so all but the newest can try again."""
        job = self.scheduler.running[-1]
        job.error = OutOfMemoryError(f"out of memory while sampling. {self._advice()}".strip())
        return job
