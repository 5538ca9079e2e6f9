"""Turns a caller's options into plans. This work stays off the engine's thread."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from emu_gen.checkpoint.adapter_set import NO_ADAPTERS, AdapterSet
from emu_gen.errors import InputError, OptionError
from emu_gen.media.pictures import LARGE_PICTURE, opened
from emu_gen.messages import Option
from emu_gen.options import BATCH_SIZE, Lora
from emu_gen.pipeline import Pipeline, Plan
from emu_gen.pipeline.canvas import border_for
from emu_gen.pipeline.plan import usual_outline
from emu_gen.pipeline.references import read_reference
from emu_gen.pipeline.sizing import UnloadedModel, size_for
from emu_gen.request import Encoded, Request
from emu_gen.server.errors import bad_field
from emu_gen.server.fields import is_called

log = logging.getLogger("emu_gen")

# An edit that keeps its size needs its source whole, and is blended on the engine's thread.
MAX_KEPT = 51_000_000

T = TypeVar("T")


def read_adapters(model: UnloadedModel, named: Mapping[str, Lora]) -> dict[str, AdapterSet]:
    """They are held in memory from here on, so no request opens a file."""
    for name in named:
        if is_called(model.checkpoint.name, name):
            raise OptionError("adapter", f"{name} is the name of the model. Choose another.")
    return {n: model.read_switchable(one, Option("adapter", n)) for n, one in named.items()}


def load_pipeline(
    model: UnloadedModel, defaults: Mapping[str, Any], sets: Collection[AdapterSet] = ()
) -> Pipeline:
    """Reserves memory for a full batch of pictures, and for an edit if one is possible."""
    checkpoint, count = model.checkpoint, model.options.batch_size or BATCH_SIZE
    batch = [usual_outline(checkpoint, "t2i", defaults)] * count
    batch += [usual_outline(one.on(checkpoint), "t2i", defaults) for one in sets]  # for their lags
    sizing = size_for(model, batch, [*sets])
    if "x2i" in checkpoint.family.tasks:
        with_edit = size_for(model, [*batch, usual_outline(checkpoint, "x2i", defaults)], [*sets])
        if with_edit.judge().fits:
            sizing = with_edit
        elif sizing.judge().fits:
            log.warning(
                "A full-size edit does not fit in memory. `emu-gen check --image` says why."
            )
    return Pipeline(sizing)


class RequestPlanner:
    def __init__(
        self, pipeline: Pipeline, defaults: Mapping[str, Any], adapters: Mapping[str, AdapterSet]
    ) -> None:
        self.pipeline, self.defaults = pipeline, defaults
        self.models = {pipeline.checkpoint.name: NO_ADAPTERS, **adapters}  # by their ids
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

    async def plans(
        self, request: Request, defaults: Mapping[str, Any], model: str, count: int
    ) -> list[Plan]:
        """Answer i has the seed plus i. A picture is never a string, which would name a file."""
        plan = partial(self.pipeline.plan, request, defaults=defaults, adapters=self.models[model])
        if request.images:
            files = [_file_of(one) for one in (*request.images, request.mask)]
            first = await self.decode(list(filter(None, files)), partial(plan, LARGE_PICTURE))
            # The plan holds its own copies, so the uploads can be freed while it waits.
            images, mask = (b"",) * len(request.images), None if request.mask is None else b""
            first = replace(first, request=replace(first.request, images=images, mask=mask))
        else:  # A request without references does not wait for other callers' uploads.
            first = await asyncio.to_thread(plan)
        return [replace(first, request=first.request.variant(index)) for index in range(count)]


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
