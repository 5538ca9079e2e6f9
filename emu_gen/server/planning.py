"""Turns a caller's options into plans. This work stays off the engine's thread."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from emu_gen.errors import InputError
from emu_gen.media.pictures import LARGE_PICTURE, opened
from emu_gen.options import BATCH_SIZE, ModelOptions
from emu_gen.pipeline import Pipeline, Plan
from emu_gen.pipeline.canvas import border_for
from emu_gen.pipeline.plan import usual_outline
from emu_gen.pipeline.references import read_reference
from emu_gen.pipeline.sizing import find_model, size_for
from emu_gen.request import Encoded, Request
from emu_gen.server.errors import bad_field

log = logging.getLogger("emu_gen")

# An edit that keeps its size needs its source whole, and is blended on the engine's thread.
MAX_KEPT = 51_000_000

T = TypeVar("T")


def load_pipeline(options: ModelOptions, defaults: Mapping[str, Any]) -> Pipeline:
    """Reserves memory for a full batch of pictures, and for an edit if one is possible."""
    model = find_model(options)
    batch = [usual_outline(model.checkpoint, "t2i", defaults)] * (options.batch_size or BATCH_SIZE)
    sizing = size_for(model, batch)
    if "x2i" in model.checkpoint.family.tasks:
        with_edit = size_for(model, [*batch, usual_outline(model.checkpoint, "x2i", defaults)])
        if with_edit.judge().fits:
            sizing = with_edit
        elif sizing.judge().fits:
            log.warning(
                "A full-size edit does not fit in memory. `emu-gen check --image` says why."
            )
    return Pipeline(sizing)


class RequestPlanner:
    def __init__(self, pipeline: Pipeline, defaults: Mapping[str, Any]) -> None:
        self.pipeline, self.defaults = pipeline, defaults
        self._reader = ThreadPoolExecutor(1, "emu-gen-reader")
        self._large_turn = asyncio.Lock()

    async def read(self, work: Callable[..., T], *arguments: Any) -> T:
        """Runs work that can take much memory, such as decoding an upload, one call at a time."""
        return await asyncio.get_running_loop().run_in_executor(self._reader, work, *arguments)

    async def decode(self, files: Sequence[bytes], work: Callable[[], T]) -> T:
        """Runs `work`, which decodes `files`. A huge picture takes seconds and most of a gigabyte.

        Only one request with such pictures is in the reader's queue at a time, so that the others
        wait for one at most.
        """

        def unless_large() -> list[T]:
            return [] if any(pixels_in(file) > LARGE_PICTURE for file in files) else [work()]

        if done := await self.read(unless_large):
            return done[0]
        async with self._large_turn:
            return await self.read(work)

    async def plans(self, request: Request, defaults: Mapping[str, Any], count: int) -> list[Plan]:
        """Answer i has the seed plus i. A picture is never a string, which would name a file."""
        if request.images:
            files = [_file_of(one) for one in (*request.images, request.mask)]
            first = await self.decode(
                list(filter(None, files)), lambda: self._plan(request, defaults)
            )
        else:  # A request without references does not wait for other callers' uploads.
            first = await asyncio.to_thread(self.pipeline.plan, request, defaults=defaults)
        return [replace(first, request=first.request.variant(index)) for index in range(count)]

    def _plan(self, request: Request, defaults: Mapping[str, Any]) -> Plan:
        plan = self.pipeline.plan(request, LARGE_PICTURE, defaults)
        # The plan holds its own copies, so the uploads can be freed while it waits.
        mask = None if request.mask is None else b""
        emptied = replace(plan.request, images=(b"",) * len(request.images), mask=mask)
        return replace(plan, request=emptied)


def kept_pixels(request: Request) -> int:
    """The pixels of an edit that keeps its size, with any border. Raises above the limit."""
    first = request.images[0]
    source, mask = (pixels_in(_file_of(one)) for one in (first, request.mask))
    result = source
    if request.extend and isinstance(first, bytes) and 0 < source <= MAX_KEPT:
        upright = read_reference(first, 0).picture  # The header's size may be turned.
        assert not isinstance(upright, Encoded)
        width, height = upright.size
        left, top, right, bottom = border_for(request.extend, (width, height))
        result = (left + width + right) * (top + height + bottom)
    sizes = ("image", "the first reference", source), ("mask", "it", mask)
    for name, subject, pixels in (*sizes, ("extend", "the result", result)):
        if pixels > MAX_KEPT:
            raise bad_field(
                name,
                f"{subject} has {pixels / 10**6:.1f} megapixels, and this server's limit for an "
                f"edit that keeps its size is {MAX_KEPT // 10**6}. Scale it down.",
            )
    return result


def _file_of(picture: object) -> bytes | None:
    file = picture.picture if isinstance(picture, Encoded) else picture
    return file if isinstance(file, bytes) else None


def pixels_in(data: bytes | None) -> int:
    # Reading the picture reports the same faults, so they are dropped here.
    with suppress(InputError), opened(data or b"") as image:
        return image.width * image.height
    return 0
