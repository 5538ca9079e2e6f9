"""From a caller's options to plans that the engine can start, off the engine's thread."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from PIL import Image

from emu_gen.errors import InputError
from emu_gen.media.pictures import open_picture
from emu_gen.pipeline import Pipeline, Plan, Result
from emu_gen.request import Request, overlay
from emu_gen.server.refusals import Refusal, bad_field, in_fields
from emu_gen.tasks import SINGLE_IMAGE

log = logging.getLogger("emu_gen")

MAX_PROMPT = 32_000  # characters, as at OpenAI

T = TypeVar("T")


def make_request(
    defaults: Mapping[str, Any], options: Mapping[str, Any], images: Sequence[Any] = ()
) -> Request:
    """`defaults` are the server's own, which hold wherever they apply."""
    task = str(options.get("task") or ("x2i" if images else "t2i")).strip().lower()
    unwanted: set[str] = set()
    if images:
        unwanted |= {"size", "aspect"}  # the first reference sets the shape
    elif options.get("size") is not None:
        unwanted.add("area")
    if task in SINGLE_IMAGE:
        unwanted.add("max_images")
    if task == "ask":
        unwanted |= set(Request.IMAGE_ONLY)
    usual = {name: value for name, value in defaults.items() if name not in unwanted}
    return Request(**overlay(usual, options), images=tuple(images))


def usual_requests(defaults: Mapping[str, Any], batch_size: int) -> list[Request]:
    """What to load for: a cache for a full batch of pictures, and room for an edit's encoder."""
    picture = make_request(defaults, {"prompt": "a picture"})
    edit = make_request(defaults, {"prompt": "a picture"}, [Image.new("RGB", (64, 64))])
    return [picture] * batch_size + [edit]


class Planner:
    def __init__(self, pipeline: Pipeline, defaults: Mapping[str, Any]) -> None:
        self.pipeline, self.defaults = pipeline, defaults
        # One at a time: three references of 200 megapixels take gigabytes until they are resized.
        self._reader = ThreadPoolExecutor(1, "emu-gen-reader")

    async def read(self, work: Callable[..., T], *arguments: Any) -> T:
        """Runs work that unpacks what a caller sent."""
        return await asyncio.get_running_loop().run_in_executor(self._reader, work, *arguments)

    async def plans(
        self, options: Mapping[str, Any], files: Sequence[bytes], count: int = 1
    ) -> list[Plan]:
        """Answer i has the seed + i. References come as bytes only: a text would be a path."""
        for name in ("prompt", "negative_prompt"):
            if isinstance(text := options.get(name), str) and len(text) > MAX_PROMPT:
                raise bad_field(name, f"{len(text):,} characters, and the limit is {MAX_PROMPT:,}")
        request = make_request(self.defaults, options, files)
        if files:
            first = await self.read(self._plan, request, files)
        else:  # need not wait behind someone's uploads
            first = await asyncio.to_thread(self.pipeline.plan, request)
        return [replace(first, request=first.request.variant(index)) for index in range(count)]

    def _plan(self, request: Request, files: Sequence[bytes]) -> Plan:
        with noting() as notes:
            pictures = [read_upload(data, f"image {n}") for n, data in enumerate(files, 1)]
            plan = self.pipeline.plan(replace(request, images=tuple(pictures)))
        # The plan has them resized. At their full size they would stay in memory while it waits.
        emptied = replace(plan.request, images=(b"",) * len(files))
        return replace(plan, request=emptied, notes=notes + plan.notes)


def read_upload(data: bytes, name: str) -> Image.Image:
    try:
        return open_picture(data)
    except InputError as error:
        message = str(error).replace("the picture", name, 1)
        raise Refusal(400, "invalid_image", message, "image") from None


@contextmanager
def noting() -> Iterator[list[str]]:
    """The notes that this thread logs, such as that a GIF's first frame is used."""
    notes: list[str] = []
    thread = threading.get_ident()

    def keep(record: logging.LogRecord) -> bool:
        if record.thread == thread:
            notes.append(record.getMessage())
        return record.thread != thread  # they are for the caller, not for the server's log

    log.addFilter(keep)
    try:
        yield notes
    finally:
        log.removeFilter(keep)


def notes_of(plan: Plan) -> list[str]:
    return [in_fields(note) for note in dict.fromkeys(plan.notes)]


def usage(plan: Plan, results: Sequence[Result]) -> dict[str, Any]:
    """In OpenAI's shape. An image's tokens are its whole span: header, codes and row ends."""
    read = len(plan.blank_spec().prompt.conditional)
    seen = sum(reference.grid.tokens for reference in plan.references)
    written = sum(len(result.tokens) for result in results)
    drawn = sum(settings.grid.tokens for result in results for settings in result.settings)
    return {
        "input_tokens": read,
        "input_tokens_details": {"image_tokens": seen, "text_tokens": read - seen},
        "output_tokens": written,
        "output_tokens_details": {"image_tokens": drawn, "text_tokens": written - drawn},
        "total_tokens": read + written,
    }
