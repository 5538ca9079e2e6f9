"""Continuous batching: jobs join and leave between passes, and the KV cache follows their need."""

import time
from collections.abc import Callable, Hashable

from emu_gen.checkpoint.adapter_set import NO_ADAPTERS, AdapterSet
from emu_gen.engine.job import Job, Usage
from emu_gen.engine.methods.base import Method
from emu_gen.engine.methods.diagonal import Diagonal
from emu_gen.engine.methods.raster import Raster
from emu_gen.engine.methods.wavefront import Wavefront
from emu_gen.engine.runner import Runner
from emu_gen.engine.scheduler import FIRST_SLOT, Scheduler
from emu_gen.engine.spec import JobSpec, Lengths
from emu_gen.errors import DoesNotFitError, OutOfMemoryError
from emu_gen.messages import Option, Part
from emu_gen.model.cache import whole_steps
from emu_gen.model.placement import Placement
from emu_gen.stream.vocabulary import Vocabulary
from vq_decoder.memory import is_out_of_memory

# Resizing the cache destroys every CUDA graph, so it grows by more than is needed at the moment.
SPARE_SLOTS = 512  # for each job, so that slightly longer prompts still fit
GROWTH = 1.5


def prefill_chunk(placement: Placement) -> int:
    """Prompt tokens a pass: enough to fill the device, and too few to stall other jobs."""
    return 2048 if placement.kind.wide else 256


class Engine:
    """Not thread-safe: one thread submits, steps and cancels."""

    def __init__(
        self,
        runner: Runner,
        vocabulary: Vocabulary,
        max_slots: int,
        max_jobs: int,
        advice: Callable[[], Part] = lambda: "",
    ) -> None:
        self.runner, self._vocabulary, self._advice = runner, vocabulary, advice
        self.scheduler = Scheduler(max_slots, max_jobs, prefill_chunk(runner.placement))
        self._usual_method: type[Method] = Diagonal if runner.config.vertical_layers else Raster
        self.usage = Usage()  # of all jobs, a shared pass counting once
        # Set when memory has run out: how many jobs may run together until the engine is idle.
        self._jobs_that_fit: int | None = None
        self._retried: Job | None = None

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running)

    @property
    def max_slots(self) -> int:
        """The most that one job can have."""
        return self.scheduler.max_slots - FIRST_SLOT

    def room(self, lengths: Lengths) -> int:
        """The tokens that an answer may have, within the positions and the cache."""
        room = lengths.room(self.runner.config.max_positions, self.max_slots)
        if room < lengths.rules.fewest_tokens:
            needed = sum(lengths.slots(lengths.rules.fewest_tokens))
            raise DoesNotFitError(
                f"this request needs a cache of {needed:,} tokens, and memory allows "
                f"{self.max_slots:,}. Use ",
                Option("kv_cache", "int8"),
                ", a smaller size or fewer references.",
            )
        return room

    def warm_up(
        self, slots: int, jobs: int = 1, wave: int = 0, adapters: AdapterSet = NO_ADAPTERS
    ) -> None:
        """Allocates the cache that `jobs` need together, and captures graphs for it.

        `wave` is the most tokens that one of them feeds a branch in a pass of a wavefront.
        """
        self._grow_cache(FIRST_SLOT + slots, jobs)
        self.capture_graphs(wave, adapters)

    def capture_graphs(self, wave: int, adapters: AdapterSet) -> None:
        """Of the base model, and of every set that is no wider than `adapters`. Only while idle."""
        if self.runner.forward.graphs is None:
            return
        self.scheduler.forget_finished_jobs()  # These passes write over their prompts.
        cost = self.runner.cost
        passes = [*self._usual_method.warm_up_passes(cost), *Wavefront.warm_up_passes(cost, wave)]
        # The widest comes first, so that the others fit into the memory that it leaves free.
        passes.sort(key=lambda one: -len(one[0].tokens))
        for one in dict.fromkeys([NO_ADAPTERS, adapters]):
            self.runner.use_adapters(one)
            self.runner.warm_up(passes)

    def submit(self, spec: JobSpec, group: Hashable = None) -> Job:
        """Groups take turns. The jobs of one group start in the order of their arrival."""
        if not self.busy:
            self._jobs_that_fit = self._retried = None
        method = spec.method or (Wavefront if spec.lag else self._usual_method)
        job = Job(spec, self._vocabulary, self.room(spec.lengths), method, self.runner.cost)
        self.scheduler.add(job, group)
        return job

    def cancel(self, job: Job) -> None:
        self.scheduler.remove(job)

    def run_alone(self, spec: JobSpec) -> Job:
        """Runs one job to its end, while all the others wait."""
        self._preempt_all()
        usual = self.scheduler
        usual.forget_finished_jobs()
        self.scheduler = Scheduler(usual.max_slots, 1, usual.prefill_chunk)
        try:
            job = self.submit(spec)
            while not job.done:
                self.step()
        finally:
            self.scheduler = usual
        return job

    def step(self) -> list[Job]:
        """One pass. Returns the jobs that it moved on; those that are `done` have left."""
        self.scheduler.admit(self._jobs_that_fit or self.scheduler.max_jobs)
        moved = None
        try:
            moved = self._run_pass()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        if moved is None:  # the traceback is gone by now, so the pass's tensors are free
            moved = self._recover()
        moved += [job for job in self.scheduler.running if job.done and job not in moved]
        for job in moved:
            if job.done:
                self.scheduler.remove(job)
        return moved

    def release_memory(self) -> bool:
        """Gives memory back to the device. Returns False once there is no more to give.

        The unused part of the cache goes first. Then the running jobs are preempted.
        """
        if self.runner.slots <= whole_steps(self.scheduler.slots_needed):
            self._preempt_all()
        return self._shrink_cache()

    def _preempt_all(self) -> None:
        for job in reversed(self.scheduler.running.copy()):
            self.scheduler.preempt(job)

    def _run_pass(self) -> list[Job]:
        began, scheduler = time.perf_counter(), self.scheduler
        if scheduler.slots_needed > self.runner.slots:
            self._grow_cache(scheduler.slots_needed, len(scheduler.running))
        while scheduler.copies:
            self.runner.copy(*scheduler.copies[0][1])
            del scheduler.copies[0]
        works = scheduler.next_pass()
        if works:  # They all have the same adapters.
            self.runner.use_adapters(next(iter(works)).spec.adapters)
        samples = self.runner.run(list(works.values())) if works else []
        for (job, work), drawn in zip(works.items(), samples, strict=True):
            job.accept(work, drawn)
        seconds = time.perf_counter() - began
        for job, work in works.items():
            job.usage.add(work.draw is not None, seconds)
        self.usage.add(any(drawn.ids for drawn in samples), seconds)
        return list(works)

    def _grow_cache(self, needed: int, jobs: int) -> None:
        if self._jobs_that_fit is None:
            needed = max(needed + jobs * SPARE_SLOTS, int(GROWTH * self.runner.slots))
        self.runner.reserve(min(whole_steps(needed), self.scheduler.max_slots))

    def _shrink_cache(self) -> bool:
        """Shrinks it to what the running jobs use. Returns whether that frees anything."""
        slots = whole_steps(self.scheduler.slots_needed)
        if shrinks := slots < self.runner.slots:
            self.scheduler.forget_finished_jobs()
            self.runner.resize(slots)
        return shrinks

    def _recover(self) -> list[Job]:
        """After a pass ran out of memory, which changes no job's tokens. The newest job waits
        until another ends. A job fails only if it runs out twice with the device to itself."""
        scheduler = self.scheduler
        newest, alone = scheduler.running[-1], len(scheduler.running) == 1
        self._jobs_that_fit = max(len(scheduler.running) - 1, 1)
        for job in dict.fromkeys([newest, *(job for job, _ in scheduler.copies)]):
            scheduler.preempt(job)
        self._shrink_cache()
        if alone and newest is self._retried:
            newest.error = OutOfMemoryError("out of memory while sampling. ", self._advice())
            return [newest]
        if alone:
            self._retried = newest
        return []
