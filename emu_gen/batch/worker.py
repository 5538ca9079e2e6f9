"""Makes items with one loaded model. A single process, a shard and a Ray actor all use it."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from PIL import Image

from emu_gen.batch import identity, thumbnails
from emu_gen.batch.adapters import AdapterSets, VariedAdapter, read_sets
from emu_gen.batch.folder import BatchFolder, Record
from emu_gen.batch.layouts import BatchItem
from emu_gen.errors import EmuError
from emu_gen.media.colours import to_srgb
from emu_gen.media.metadata import picture_bytes
from emu_gen.media.settings import PRECISION_OPTIONS
from emu_gen.media.story import PAGE, SEGMENTS, StoryFolder
from emu_gen.messages import Message, as_flag
from emu_gen.options import ModelOptions
from emu_gen.parallel.launch import follow_unless_rank_0
from emu_gen.pipeline import Done, Event, Failed, Passage, Picture, Pipeline, Result
from emu_gen.pipeline.plan import lag_in, resolve
from emu_gen.pipeline.sizing import find_model, outlines_of, size_for
from emu_gen.request import Request
from emu_gen.tasks import INTERLEAVED

Outcome = tuple[str, str | None]  # an item's name, and the cause if it failed


@dataclass
class _ActiveItem:
    item: BatchItem
    results: dict[int, Result] = field(default_factory=dict)  # by part
    story: StoryFolder | None = None
    facts: Record = field(default_factory=dict)  # for its record


def load_pipeline(
    options: ModelOptions, requests: Sequence[Request], adapters: Sequence[VariedAdapter | None]
) -> tuple[Pipeline, AdapterSets]:
    """As `Pipeline.load`, with memory for the requests under each of the adapters."""
    follow_unless_rank_0(options.tensor_parallel or 1)
    model = find_model(options)
    sets = read_sets(model, adapters)
    # Of all that an adapter adds to a request, only its lag affects the memory.
    checkpoints = (sets[one].on(model.checkpoint) for one in adapters)
    by_lag = {one.settings.defaults.get("lag"): one for one in checkpoints}
    outlines = [outline for one in by_lag.values() for outline in outlines_of(requests, one)]
    return Pipeline(size_for(model, outlines, [*sets.values()])), sets


class BatchWorker:
    def __init__(self, pipeline: Pipeline, sets: AdapterSets, folder: BatchFolder) -> None:
        if header := folder.read_header():
            digests = [adapter.record["digest"] for adapter in pipeline.checkpoint.adapters]
            identity.check_loaded(header["model"], pipeline.options, digests)
        self.pipeline, self._sets, self._folder = pipeline, sets, folder
        self._adapter: VariedAdapter | None = None  # of the requests in the pipeline
        self._active: dict[str, _ActiveItem] = {}
        self._waiting: deque[tuple[str, int, Request]] = deque()
        self._outcomes: list[Outcome] = []

    def fill(self, items: Iterator[BatchItem]) -> bool:
        """Submits requests while the pipeline has room. Returns whether `step` has work to do."""
        while self.pipeline.active < self.pipeline.batch_size:
            if not self._waiting:
                if (item := next(items, None)) is None:
                    break
                self._active[item.name] = _ActiveItem(item)
                self._waiting += [(item.name, *pair) for pair in enumerate(item.requests)]
            name, part, request = self._waiting[0]
            adapter = self._active[name].item.row.adapter if name in self._active else self._adapter
            if self.pipeline.active and adapter != self._adapter:
                break  # Two adapters would take turns, each with passes that are half empty.
            self._adapter = adapter
            self._waiting.popleft()
            with self._failing(name):
                if name in self._active:  # another part of its grid may have failed
                    self._submit(self._active[name], part, request)
        return bool(self.pipeline.active or self._outcomes)

    def step(self) -> list[Outcome]:
        """Runs one pass. Returns the items that have ended since the last call."""
        for event in self.pipeline.step() if self.pipeline.active else ():
            name, part = cast(tuple[str, int], event.key)
            with self._failing(name):
                if name in self._active:
                    self._handle(self._active[name], part, event)
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def stop(self) -> None:
        """Cancels the items in progress. Their tokens are saved, and stories are marked."""
        while self._active:
            _, work = self._active.popitem()
            tokens = self._cancel(work)
            with contextlib.suppress(EmuError):  # the cause of the stop matters more
                self._folder.check_present()
                if tokens:
                    self._folder.save_tokens(work.item, tokens)
                if work.story:
                    work.story.finish("interrupted")

    def _cancel(self, work: _ActiveItem) -> list[int]:
        """The tokens of the item's first request that has any."""
        running = [self.pipeline.cancel((work.item.name, part)) for part in range(work.item.parts)]
        return next(filter(None, [*(one.tokens for one in work.results.values()), *running]), [])

    @contextlib.contextmanager
    def _failing(self, name: str) -> Iterator[None]:
        """An error fails this item, and the others go on."""
        try:
            yield
        except EmuError as error:
            self._fail(name, error, [])

    def _submit(self, work: _ActiveItem, part: int, request: Request) -> None:
        item = work.item
        request = item.row.with_contents(request)
        if not self._folder.metadata:
            request = replace(request, embed_references=None)
        plan = self.pipeline.plan(request, adapters=self._sets[item.row.adapter])
        self.pipeline.submit(plan, (item.name, part))
        usual = resolve({"task": request.task}, plan.checkpoint)
        if request.lag is None and lag_in(usual):
            work.facts["default_lag"] = plan.request.lag or "off"
        thumbnails.write_references(self._folder, item.row, request)
        if request.task in INTERLEAVED:
            self._folder.begin(item)
            work.story = StoryFolder.for_request(self._folder.output / item.name, request)

    def _handle(self, work: _ActiveItem, part: int, event: Event) -> None:
        if isinstance(event, Passage | Picture) and work.story:
            self._folder.check_present()
        if isinstance(event, Passage) and work.story:
            work.story.add_text(event.kind, event.text)
        elif isinstance(event, Picture) and work.story:
            work.story.add_picture(event.image, event.settings if self._folder.metadata else None)
        elif isinstance(event, Failed):
            self._fail(work.item.name, event.error, event.tokens)
        elif isinstance(event, Done):
            work.results[part] = event.result
            if len(work.results) == work.item.parts:
                self._save(work)
                del self._active[work.item.name]
                self._outcomes.append((work.item.name, None))

    def _save(self, work: _ActiveItem) -> None:
        item, results = work.item, [work.results[part] for part in range(work.item.parts)]
        first, facts = results[0], _facts(results) | work.facts
        self._folder.check_present()
        if work.story:
            work.story.finish(first.ended)
            names = [*(path.name for path in work.story.pictures), SEGMENTS, PAGE]
            self._folder.write_record(item, {"status": "done", "files": names} | facts)
            return
        if self._folder.is_done(item):  # the same command is running elsewhere too
            return
        if not first.images:
            data = f"{''.join(first.text)}\n".encode()
        elif item.parts > 1:  # a grid comes from several requests, so it carries no settings
            data = picture_bytes(_grid([result.images[0] for result in results]), "png")
        else:
            settings = first.settings[0] if self._folder.metadata else None
            data = picture_bytes(first.images[0], self._folder.layout.format, settings)
            if small := thumbnails.write_result(self._folder, item, first.images[0]):
                facts["result_thumbnail"] = small
        self._folder.save(item, data, facts)

    def _fail(self, name: str, error: EmuError, tokens: list[int]) -> None:
        """If the failure cannot be recorded either, the error stops the run."""
        if (work := self._active.pop(name, None)) is None:
            raise error
        own, cause = self._cancel(work), error.message.render(as_flag)
        self._folder.fail(work.item, cause, tokens or own)
        if work.story:
            with contextlib.suppress(EmuError):
                work.story.finish("failed")
        self._outcomes.append((name, cause))


def _facts(results: list[Result]) -> Record:
    """Leaves out times, hosts and pass counts, so that every way of running gives one folder."""
    first = results[0]
    facts: Record = {"tokens": sum(len(one.tokens) for one in results), "ended": first.ended}
    if first.images:
        model = first.settings[0].model
        facts["size"] = list(first.images[0].size)
        facts["precision"] = {key: model[key] for key in PRECISION_OPTIONS if model.get(key)}
        facts |= {"lora": model["lora"]} if "lora" in model else {}
    if first.logprobs is not None:
        scores = [sum(one.logprobs or ()) for one in results]
        facts["logprob"] = scores if len(scores) > 1 else scores[0]
    notes = [Message(note).render(as_flag) for note in first.notes]
    return facts | {"text": first.text, "notes": notes}


def _grid(pictures: list[Image.Image]) -> Image.Image:
    side = pictures[0].width
    grid = Image.new("RGB", (2 * side, 2 * side))
    for index, picture in enumerate(pictures):
        grid.paste(to_srgb(picture), (index % 2 * side, index // 2 * side))
    return grid
