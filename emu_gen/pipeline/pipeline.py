"""Requests in, events and results out."""

import gc
import itertools
import logging
import time
import weakref
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from PIL.Image import Image

from emu_gen.checkpoint import memory
from emu_gen.checkpoint.adapter_set import NO_ADAPTERS, AdapterSet, read_adapter_set
from emu_gen.checkpoint.load import load_codec, load_model
from emu_gen.checkpoint.switching import added_weights, rank_of
from emu_gen.defaults import NO_DEFAULTS
from emu_gen.engine.engine import Engine
from emu_gen.engine.runner import Runner
from emu_gen.errors import EmuError, OutOfMemoryError
from emu_gen.messages import Part
from emu_gen.options import BATCH_SIZE, ModelOptions
from emu_gen.parallel import loading
from emu_gen.parallel.group import Group
from emu_gen.parallel.launch import follow_unless_rank_0
from emu_gen.pipeline import scoring
from emu_gen.pipeline.codec import ImageCodec
from emu_gen.pipeline.events import Event, Result, collect_results
from emu_gen.pipeline.plan import Plan, make_plan
from emu_gen.pipeline.references import Unencoded
from emu_gen.pipeline.run import Run
from emu_gen.pipeline.sizing import Sizing, check_runs_on, size_up
from emu_gen.pipeline.stepping import run_passes
from emu_gen.request import Reference, Request
from emu_gen.stream.parser import ImageSegment
from vq_decoder.memory import empty_cache, is_out_of_memory

log = logging.getLogger("emu_gen")


@contextmanager
def _advising(doing: str, advice: Callable[[], Part]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(f"out of memory while {doing}. ", advice()) from None


class Pipeline:
    """A loaded model. One thread drives it: by `generate` and `stream`, or `submit` and `step`."""

    def __init__(self, sizing: Sizing, suggests_calibrating: bool = True) -> None:
        """Use `load`."""
        began = time.perf_counter()
        self.options = options = sizing.model.options
        self.batch_size = options.batch_size or BATCH_SIZE
        self.checkpoint = checkpoint = sizing.model.checkpoint
        self._room = memory.share(sizing.model.placement)
        self.placement = placement = memory.fit(
            checkpoint, sizing.model.placement, sizing.demand, options
        )
        self._advice = partial(memory.advice, checkpoint, placement)
        self._group: Group | None = None
        self._sizing, self.adapters = sizing, NO_ADAPTERS  # those of `set_adapters`
        self._lift_cap = weakref.finalize(self, memory.cap(placement.device))
        try:
            with _advising("loading", self._advice):
                self._load(sizing)
        except BaseException:
            self._lift_cap()
            if self._group is not None:
                self._group.close()
            raise
        if suggests_calibrating and options.quantize == "int4" and checkpoint.scheme is None:
            log.warning(
                "Calibrated int4 stays closer to the unquantised model, at the same size and "
                "speed: `emu-gen convert --model MODEL --quantize int4 --calibrate -o DIR`."
            )
        # The model, its precision and its merged adapters, as pictures store them.
        self.record: dict[str, Any] = {
            "name": checkpoint.name,
            "vq": self.codec.network.fingerprint,
            "dtype": str(placement.dtype).removeprefix("torch."),
            "quantize": placement.quantize,
            "kv_cache": placement.kv_cache,
        }
        if checkpoint.adapters:
            self.record["lora"] = [adapter.record for adapter in checkpoint.adapters]
        self._runs: dict[Hashable, Run] = {}
        self._keys = itertools.count()
        self._closed = False
        self._seconds = {"load": time.perf_counter() - began, "encode": 0.0, "decode": 0.0}

    def _load(self, sizing: Sizing) -> None:
        checkpoint, placement, demand = self.checkpoint, self.placement, sizing.demand
        if placement.ranks == 1:
            runner = Runner(load_model(checkpoint, placement), placement)
            limit = partial(memory.cache_limit, checkpoint, placement)
        else:
            runner = loading.load_runner(checkpoint, placement, demand, self.options)
            limit, self._group = partial(loading.cache_limit, runner), runner.group
            weakref.finalize(self, runner.close)  # for a pipeline that is dropped unclosed
        network = load_codec(checkpoint, placement)
        runner.use_adapters(sizing.adapters)  # before the cache's limit is taken from what is free
        self.engine = Engine(
            runner, checkpoint.vocabulary, limit(demand), self.batch_size, self._advice
        )
        self.codec = ImageCodec(network, placement, self.engine.release_memory)
        if demand.decode_grid is not None:
            self.codec.warm_up(demand.decode_grid)
        self.engine.warm_up(sizing.slots, sizing.jobs, sizing.wave, sizing.adapters)
        empty_cache(placement.device)

    @classmethod
    def load(
        cls,
        options: ModelOptions | str | None = None,
        requests: Sequence[Request] = (),
        adapters: Any = (),
    ) -> "Pipeline":
        """`options` may be just the model. `requests`, if known, are checked before the weights
        load, choose the default model and size the cache. Others can follow. Likewise
        `adapters`, which are what `set_adapters` takes.

        With `tensor_parallel` under torchrun, only a group's first rank returns from this.
        """
        if not isinstance(options, ModelOptions):
            options = ModelOptions(model=options)
        follow_unless_rank_0(options.tensor_parallel or 1)
        pipeline = cls(sizing := size_up(options, requests, adapters=adapters))
        pipeline.adapters = sizing.adapters
        return pipeline

    def close(self) -> None:
        """Cancels what is running, frees the device and ends the other ranks, if any.

        A second call does nothing.
        """
        if self._closed:
            return
        for key in list(self._runs):
            self.cancel(key)
        self._closed = True
        self.engine.runner.close()
        self.codec.close()
        gc.collect()  # compiling leaves reference cycles that can hold tensors
        empty_cache(self.placement.device)
        self._lift_cap()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def failure(self) -> EmuError | None:
        """Why the ranks have stopped, if they have. Such a pipeline runs nothing more."""
        return self._group.failure if self._group else None

    @property
    def active(self) -> int:
        """Requests that are running or waiting."""
        return len(self._runs)

    @property
    def waiting(self) -> list[Hashable]:
        """The keys of the requests that wait for a place, for cache, or for their adapters."""
        jobs = set(self.engine.scheduler.active)
        return [key for key, run in self._runs.items() if run.job not in jobs]

    @property
    def passes(self) -> int:
        """Sampling passes since loading."""
        return self.engine.usage.passes

    @property
    def seconds(self) -> dict[str, float]:
        """Since loading. Encoding references counts as prefill."""
        own, engine = self._seconds, self.engine.usage.seconds
        return {
            "load": own["load"],
            "prefill": engine["prefill"] + own["encode"],
            "sample": engine["sample"],
            "decode": own["decode"],
        }

    def set_adapters(self, adapters: Any) -> None:
        """Replaces the switchable adapters, which go on top of those that `lora` merged.

        Each is `"PATH[:SCALE]"`, `(config, state_dict)` or `(config, state_dict, scale)`, as PEFT
        has them. The tensors are copied. If this fails, the old adapters stay in force.
        """
        self._check_open()
        self._check_idle()
        wanted = read_adapter_set(adapters, self.checkpoint, self.options)
        # Every pass switches to the adapters of its jobs, so a failure here needs no undoing.
        with _advising("switching adapters", self._advice):
            self._make_room_for(wanted)
            self.engine.runner.use_adapters(wanted)
        self.adapters = wanted

    def _make_room_for(self, adapters: AdapterSet) -> None:
        """If these need more than any before them, takes their memory from the cache's share."""
        sizing, placement, engine = self._sizing, self.placement, self.engine
        weights = max(added_weights(adapters, placement), sizing.demand.adapter_weights)
        demand = sizing.demand._replace(adapter_weights=weights)
        widest = max(sizing.adapters, adapters, key=rank_of)
        if (demand, widest) == (sizing.demand, sizing.adapters):
            return
        more = (weights - sizing.demand.adapter_weights) * placement.dtype.itemsize
        limit = memory.lowered_cache_limit(
            self.checkpoint, placement, demand, self._room, engine.scheduler.max_slots, more
        )
        if engine.runner.slots > limit:
            engine.release_memory()
        engine.runner.use_adapters(widest)  # first, since a larger rank destroys the graphs
        engine.capture_graphs(sizing.wave, widest)
        engine.scheduler.max_slots = limit
        self._sizing = replace(sizing, demand=demand, adapters=widest)

    def record_of(self, adapters: AdapterSet) -> dict[str, Any]:
        """`record`, for a picture that is made with these switchable adapters too."""
        lora = [*self.record.get("lora", ()), *adapters.records]
        return self.record | ({"lora": lora} if lora else {})

    def plan(
        self,
        request: Request,
        max_pixels: int | None = None,
        defaults: Mapping[str, Any] = NO_DEFAULTS,
        adapters: AdapterSet | None = None,
    ) -> Plan:
        """Checks a request and reads its references, for `submit`. Safe on any thread.

        A reference above `max_pixels` is shrunk as it is read, unless the result keeps its size.
        `defaults` are options that rank below the request's and above the model's.
        `adapters` take the place of those that `set_adapters` set.
        """
        adapters = self.adapters if adapters is None else adapters
        return make_plan(
            request, self.checkpoint, self.record["vq"], max_pixels, defaults, adapters
        )

    def submit(
        self,
        request: Request | Plan,
        key: Hashable = None,
        *,
        group: Hashable = None,
        log_notes: bool = True,
    ) -> Hashable:
        """Queues a request, or raises what is wrong with it. Returns the key of its events.

        Groups take turns, so that one with many requests starves no other. Notes can quote the
        prompt, so a server keeps them out of its log.
        """
        self._check_open()
        key = ("request", next(self._keys)) if key is None else key
        if key in self._runs:
            raise EmuError(f"the key {key!r} belongs to a request that is still running")
        plan = request if isinstance(request, Plan) else self.plan(request)
        check_runs_on(self.placement.ranks, plan.request)
        if plan.unchecked:
            plan = self.plan(
                replace(plan.unchecked, seed=plan.request.seed), adapters=plan.adapters
            )
        lengths = plan.lengths
        if (room := self.engine.room(lengths)) < lengths.room(self.checkpoint.config.max_positions):
            plan.notes.append(f"Memory limits this answer to {room:,} tokens.")
        images = self._encode(plan.references)
        said = {note for run in self._runs.values() for note in run.notes}  # so each is logged once
        for note in (note for note in plan.notes if log_notes and note not in said):
            log.warning(note)
        job = self.engine.submit(plan.spec(images), group)
        self._runs[key] = Run(key, plan, job, images, self.codec, self.record_of(plan.adapters))
        return key

    def _check_open(self) -> None:
        if self._closed:
            raise EmuError("the pipeline is closed. Load another.")
        if self._group is not None:
            self._group.check()

    def _check_idle(self) -> None:
        if self._runs:
            raise EmuError("the pipeline is busy. Finish or close the last stream first.")

    def _encode(self, pictures: Sequence[ImageSegment | Unencoded]) -> list[ImageSegment]:
        began = time.perf_counter()
        with _advising("encoding the references", self._advice):
            images = [self.codec.encode(picture) for picture in pictures]
        self._seconds["encode"] += time.perf_counter() - began
        return images

    def step(self) -> list[Event]:
        """One pass for all running requests. One that fails gets `Failed`, and the rest go on."""
        if self._closed:
            return []
        moved = set(self.engine.step())
        events: list[Event] = []
        for run in [run for run in self._runs.values() if run.job in moved]:
            before = run.decode_seconds
            events += run.events()
            self._seconds["decode"] += run.decode_seconds - before
            if run.job.done:
                self.cancel(run.key)
        return events

    def cancel(self, key: Hashable) -> list[int]:
        """Frees the request's cache at once, and returns its tokens so far."""
        if (run := self._runs.pop(key, None)) is None:
            return []
        self.engine.cancel(run.job)
        return run.job.answer.tokens

    def probe(self) -> None:
        """Samples a tiny picture while all requests wait. Raises if the device no longer works."""
        plan = self.plan(Request("a", size=(1, 1), seed=0, max_text_tokens=0))
        if (error := self.engine.run_alone(plan.spec([])).error) is not None:
            raise error

    def tokens(self, key: Hashable) -> list[int]:
        """The tokens that a running request has so far."""
        return list(self._runs[key].job.answer.tokens) if key in self._runs else []

    def preview(self, key: Hashable) -> Image | None:
        """The finished rows of the image that the request is drawing, if there are any.

        A diagonal model gives the whole picture, grey where it is still to be drawn.
        """
        with _advising("decoding a preview", self._advice):
            return self._runs[key].preview() if key in self._runs else None

    def stream(self, requests: Request | Iterable[Request | Plan]) -> Generator[Event, None, None]:
        """Runs the requests together, each keyed by its index. Closing it cancels the rest."""
        self._check_idle()
        queue = [requests] if isinstance(requests, Request) else requests
        try:
            for events in run_passes(self, queue):
                yield from events
        finally:
            for key in list(self._runs):
                self.cancel(key)

    def generate_all(self, requests: Iterable[Request | Plan]) -> list[Result]:
        """In the order of the requests. Raises the first failure."""
        with closing(self.stream(requests)) as events:
            return collect_results(events)

    def score(
        self,
        picture: Reference,
        prompt: str,
        *,
        images: Sequence[Reference] = (),
        area: int | None = None,
    ) -> float:
        """The picture's negative log-likelihood in nats a code: unguided, before temperature and
        top-k, and normalised over the codebook alone. `images` are an edit's references."""
        self._check_open()
        self._check_idle()
        request = Request.from_options({"prompt": prompt, "images": images, "area": area})
        plan, sized = scoring.plan_score(
            picture, request, self.checkpoint, self.record["vq"], self.adapters
        )
        for note in plan.notes:
            log.warning(note)
        *sources, scored = self._encode([*plan.references, sized])
        job = self.engine.submit(scoring.score_spec(plan, sources, scored))
        try:
            while not job.done:
                self.engine.step()
        finally:
            self.engine.cancel(job)
        if job.error is not None:
            raise job.error
        return -sum(job.logprobs()) / scored.grid.codes

    def generate(self, request: Request | Plan | str) -> Result:
        return self.generate_all([Request(request) if isinstance(request, str) else request])[0]
