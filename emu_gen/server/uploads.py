"""Limits on request bodies: the size of one, the bytes of all, and the time to send one.

A small file can hold a huge picture, so edits that keep their size also share a budget of pixels.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator

from starlette.requests import Request
from starlette.types import Message, Receive

from emu_gen.io.files import MIB
from emu_gen.server.engine_loop import EngineLoop
from emu_gen.server.errors import ApiError, bad_field

MAX_BODY = 64 * MIB
BUDGET = 256 * MIB  # for all the bodies that are being received or decoded
SMALL_BODY = 128 * 1024  # A body up to this size is accepted even when the budget is used up.
STALL = 60  # seconds without a new byte
DEADLINE = 300  # seconds for a whole body
SHUTDOWN_GRACE = 5  # seconds that a body may still take after a stop signal
PIXEL_BUDGET = 160_000_000  # for the sources and the results of edits that keep their size
SMALL_PICTURE = 2_000_000  # An edit of up to this many pixels takes no more than any other.
_POLL = 0.5


class UploadBudget:
    """Counts bytes as they arrive, so that a slow caller holds only what it has sent.

    It is used on the event loop alone, so it needs no lock.
    """

    def __init__(self, engine: EngineLoop) -> None:
        self._engine = engine
        self._held = 0
        self._pixels = 0
        engine.metrics.upload_bytes.set_function(lambda: self._held)

    @contextlib.contextmanager
    def receiving(self, request: Request) -> Iterator[Request]:
        """The request, with the limits on its body. Its bytes count until the block ends."""
        _check_size(int(request.headers.get("content-length", 0)))
        size, deadline = 0, time.monotonic() + DEADLINE

        async def receive() -> Message:
            nonlocal size
            message = await self._next_message(request.receive, deadline)
            size += (length := len(message.get("body", b"")))
            self._held += length
            _check_size(size)
            if self._held > BUDGET and size > SMALL_BODY:
                cause = f"the server holds its limit of {BUDGET // MIB} MiB of uploads"
                raise self._engine.retry_later(429, "uploads_full", f"{cause}. Try again shortly.")
            return message

        try:
            yield Request(request.scope, receive)
        finally:
            self._held -= size

    @contextlib.contextmanager
    def keeping(self, pixels: int, count: int) -> Iterator[None]:
        """Holds room for a source of this many pixels, and `count` results of the same size."""
        needed = pixels * (1 + count) if pixels > SMALL_PICTURE else 0
        if needed > PIXEL_BUDGET:
            most = PIXEL_BUDGET // pixels - 1
            raise bad_field("n", f"must be at most {most} for results as large as this reference")
        if self._pixels + needed > PIXEL_BUDGET:
            cause = f"the server holds its limit of {PIXEL_BUDGET // 10**6} megapixels of edits"
            raise self._engine.retry_later(429, "uploads_full", f"{cause}. Try again shortly.")
        self._pixels += needed
        try:
            yield
        finally:
            self._pixels -= needed

    async def _next_message(self, receive: Receive, deadline: float) -> Message:
        stalled = time.monotonic() + STALL
        while (now := time.monotonic()) < min(stalled, deadline):
            if now > (self._engine.stopped_at or math.inf) + SHUTDOWN_GRACE:
                raise self._engine.shutting_down()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL):
                    return await receive()
        cause = f"stalled for {STALL}" if stalled < deadline else f"took more than {DEADLINE}"
        raise ApiError(408, "timeout", f"the body {cause} seconds", headers={"Connection": "close"})


def _check_size(size: int) -> None:
    if size > MAX_BODY:
        message = f"the request is larger than the limit of {MAX_BODY // MIB} MiB"
        raise ApiError(413, "request_too_large", message)
