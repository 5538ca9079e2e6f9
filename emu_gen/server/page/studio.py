"""What the page's controls do. All of it runs on the event loop."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any, NamedTuple

from emu_gen.errors import EmuError, InputError
from emu_gen.pipeline import Picture, Plan
from emu_gen.server.engine_loop import EngineLoop
from emu_gen.server.errors import as_api_error
from emu_gen.server.page import markup
from emu_gen.server.page.scene import Scene
from emu_gen.server.page.shelf import Item, Shelf, from_picture
from emu_gen.server.planning import RequestPlanner, notes_of
from emu_gen.server.previews import PartialImage
from emu_gen.server.submission import Submission, Subscription, Update
from emu_gen.tasks import SINGLE_IMAGE

log = logging.getLogger("emu_gen")

FRAME = 0.3  # seconds. Gradio's work on each frame takes the interpreter from the engine's thread
GALLERY = 60


class Frame(NamedTuple):
    status: str
    stage: str | None = None  # None leaves it as it is
    made: tuple[str, ...] = ()  # the pictures so far, by their names on the shelf
    running: bool = False


class Studio:
    def __init__(self, worker: EngineLoop, planner: RequestPlanner, shelf: Shelf) -> None:
        self.worker, self.planner, self.shelf = worker, planner, shelf
        self._orders: dict[str, Submission] = {}  # by browser tab

    def stop(self, tab: str) -> None:
        if order := self._orders.get(tab):
            order.stop()

    def kept(self, names: Any) -> list[tuple[str, Item]]:
        """Those of `names`, which come from the browser, that are still on the shelf."""
        listed = names[:GALLERY] if isinstance(names, list) else []
        return [(name, item) for name in listed if (item := self.shelf.get(name))]

    async def make(
        self, tab: str, options: Mapping[str, Any], references: Any
    ) -> AsyncGenerator[Frame, None]:
        """Closing it, as when the tab is closed, cancels the answer."""
        made: list[str] = []
        self.stop(tab)
        try:
            if len(files := [item.data for _, item in self.kept(references)]) < len(references):
                raise InputError("the server no longer has a reference. Add it again.")
            with self.worker.submission() as order:
                self._orders[tab] = order
                try:
                    [plan] = await self.planner.plans(options, files)
                    order.start([plan], Subscription(progress=True, previews=True))
                    async for frame in self._frames(order, plan, made):
                        if frame.running:
                            yield frame
                finally:
                    if self._orders.get(tab) is order:
                        del self._orders[tab]
        except Exception as error:
            if not isinstance(error, EmuError):
                log.exception("A request from the page failed.")
            frame = Frame(markup.failure(str(as_api_error(error))), made=tuple(made))
        yield frame

    async def _frames(self, order: Submission, plan: Plan, made: list[str]) -> AsyncIterator[Frame]:
        scene = Scene(plan.request.prompt, open_ended=plan.request.task not in SINGLE_IMAGE)
        shown = 0.0
        order.post(None)  # a first frame at once, with the stop button
        async for update in order.updates(FRAME):
            await self._take(update, scene, made)
            if isinstance(update, PartialImage) or time.monotonic() - shown >= FRAME:
                line, done = scene.progress(0)
                yield Frame(markup.status(line, done), scene.stage(), tuple(made), running=True)
                shown = time.monotonic()
        line = "Stopped." if order.stopped else scene.outcome(plan.request.seed)
        yield Frame(markup.status(line, notes=notes_of(plan)), scene.stage(), tuple(made))

    async def _take(self, update: Update | None, scene: Scene, made: list[str]) -> None:
        if isinstance(update, PartialImage):
            scene.rows = await asyncio.to_thread(markup.rows_so_far, update)
        elif isinstance(update, Picture):
            item = await asyncio.to_thread(from_picture, update)
            made.append(self.shelf.add(item))
            scene.add_picture(markup.picture(made[-1], item, update.settings.grid))
        else:
            scene.take(update)
