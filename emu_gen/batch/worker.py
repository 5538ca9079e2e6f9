"""One loaded model making items: the same code in a lone process, a shard and a Ray actor."""

import contextlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from PIL import Image

from emu_gen.batch.folder import Folder, Record
from emu_gen.batch.identity import PRECISION
from emu_gen.batch.layouts import Item
from emu_gen.errors import EmuError
from emu_gen.media.metadata import picture_bytes
from emu_gen.media.story import PAGE, SEGMENTS, StoryFolder
from emu_gen.pipeline import Done, Event, Failed, Passage, Picture, Pipeline, Result
from emu_gen.request import Request
from emu_gen.tasks import INTERLEAVED

Outcome = tuple[str, str | None]  # an item's name, and the cause if it failed


@dataclass
class _Open:
    item: Item
    results: dict[int, Result] = field(default_factory=dict)  # by part
    story: StoryFolder | None = None


class Worker:
    def __init__(self, pipeline: Pipeline, folder: Folder, metadata: bool) -> None:
        self.pipeline, self._folder, self._metadata = pipeline, folder, metadata
        self._open: dict[str, _Open] = {}
        self._waiting: deque[tuple[str, int, Request]] = deque()
        self._outcomes: list[Outcome] = []

    def advance(self, items: Iterator[Item]) -> list[Outcome]:
        """Works until something is finished, taking items only as the engine has room for them.

        Returns nothing once there is nothing left to do.
        """
        while not self._outcomes:
            self._fill(items)
            if not self.pipeline.active:
                break
            for event in self.pipeline.step():
                name, part = cast(tuple[str, int], event.key)
                if name in self._open:  # not if another part of its grid has just failed
                    try:
                        self._handle(self._open[name], part, event)
                    except EmuError as error:
                        self._fail(name, error, [])
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def _fill(self, items: Iterator[Item]) -> None:
        while self.pipeline.active < self.pipeline.batch_size:
            if not self._waiting:
                if (item := next(items, None)) is None:
                    return
                self._open[item.name] = _Open(item)
                self._waiting += [(item.name, *pair) for pair in enumerate(item.requests)]
            name, part, request = self._waiting.popleft()
            if name not in self._open:
                continue
            try:
                self.pipeline.submit(request, (name, part))
                if request.task in INTERLEAVED:
                    self._folder.begin(self._open[name].item)
                    references = cast(tuple[Path, ...], request.images)
                    path = self._folder.output / name
                    self._open[name].story = StoryFolder(path, request.prompt, references)
            except EmuError as error:
                self._fail(name, error, [])

    def _handle(self, work: _Open, part: int, event: Event) -> None:
        if isinstance(event, Passage) and work.story:
            work.story.add_text(event.kind, event.text)
        elif isinstance(event, Picture) and work.story:
            work.story.add_picture(event.image, event.settings if self._metadata else None)
        elif isinstance(event, Failed):
            self._fail(work.item.name, event.error, event.tokens)
        elif isinstance(event, Done):
            work.results[part] = event.result
            if len(work.results) == work.item.parts:
                self._save(work)
                del self._open[work.item.name]
                self._outcomes.append((work.item.name, None))

    def _save(self, work: _Open) -> None:
        item, results = work.item, [work.results[part] for part in range(work.item.parts)]
        first, facts = results[0], _facts(results)
        if work.story:
            work.story.finish(first.ended)
            names = [*(path.name for path in work.story.pictures), SEGMENTS, PAGE]
            self._folder.write_record(item, {"status": "done", "files": names} | facts)
            return
        if self._folder.is_done(item):  # the same command is running elsewhere too
            return
        if not first.images:
            data = f"{''.join(first.text)}\n".encode()
        elif item.parts > 1:  # a grid is no one request's picture, so it carries no settings
            data = picture_bytes(_grid([result.images[0] for result in results]), "png")
        else:
            settings = first.settings[0] if self._metadata else None
            data = picture_bytes(first.images[0], self._folder.layout.format, settings)
        self._folder.save(item, data, facts)

    def _fail(self, name: str, error: EmuError, tokens: list[int]) -> None:
        """If even the record cannot be written, that stops the run: nothing else could be."""
        if (work := self._open.pop(name, None)) is None:
            raise error
        for part in range(work.item.parts):
            self.pipeline.cancel((name, part))
        if work.story:
            with contextlib.suppress(EmuError):
                work.story.finish("failed")
        self._folder.fail(work.item, str(error), tokens)
        self._outcomes.append((name, str(error)))


def _facts(results: list[Result]) -> Record:
    """No time, host or pass count, so that the folder is the same whoever makes it."""
    first = results[0]
    facts: Record = {"tokens": sum(len(one.tokens) for one in results), "ended": first.ended}
    if first.images:
        model = first.settings[0].model
        facts["size"] = list(first.images[0].size)
        facts["precision"] = {key: model[key] for key in PRECISION if model.get(key)}
    return facts | {"text": first.text, "notes": first.notes}


def _grid(pictures: list[Image.Image]) -> Image.Image:
    side = pictures[0].width
    grid = Image.new("RGB", (2 * side, 2 * side))
    for index, picture in enumerate(pictures):
        grid.paste(picture, (index % 2 * side, index // 2 * side))
    return grid
