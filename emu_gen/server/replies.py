"""Sends JSON and server-sent events, and notices when a caller hangs up."""

import asyncio
import base64
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, TypeVar

from PIL.Image import Image
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from emu_gen.errors import EmuError
from emu_gen.media.metadata import Settings, picture_bytes
from emu_gen.server.errors import as_api_error
from emu_gen.server.fields import ApiOptions

log = logging.getLogger("emu_gen")

KEEP_ALIVE = 15  # seconds between comments on an idle stream, which proxies would otherwise close
UNREAD = 60  # seconds that a caller may leave a stream unread before it counts as hanging up
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # Without this, nginx buffers the events.
]

T = TypeVar("T")
Events = AsyncIterator[dict[str, Any] | None]  # None is sent as a keep-alive comment.


def json_reply(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # The JSON is ASCII, because a message may quote a lone surrogate, which UTF-8 cannot encode.
    return Response(json.dumps(body), status, headers, "application/json")


def error_reply(error: BaseException) -> Response:
    failure = as_api_error(error)
    return json_reply(failure.body(), failure.status, failure.headers)


async def encoded(image: Image, options: ApiOptions, settings: Settings | None = None) -> str:
    def encode() -> str:
        quality = {} if options.compression is None else {"quality": options.compression}
        kept = settings if options.metadata else None
        return base64.b64encode(picture_bytes(image, options.format, kept, **quality)).decode()

    return await asyncio.to_thread(encode)


class HandlerResponse(Response):
    """Lets `handle` both read the request and send the reply, inside one `with` block."""

    def __init__(self, handle: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._handle(scope, receive, send)


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Cancels `work` the moment that the caller hangs up. The body must have been read."""

    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, listening = asyncio.ensure_future(work), asyncio.create_task(hang_up())
    try:
        await asyncio.wait([working, listening], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        listening.cancel()


async def send_events(send: Send, events: Events) -> None:
    """The status goes out before the first event, so a failure becomes an `error` event."""

    async def write(event: dict[str, Any] | None) -> None:
        text = f"event: {event['type']}\ndata: {json.dumps(event)}" if event else ": waiting"
        message = {"type": "http.response.body", "body": f"{text}\n\n".encode(), "more_body": True}
        try:
            async with asyncio.timeout(UNREAD):
                await send(message)
        except TimeoutError:
            raise ClientDisconnect from None

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        async for event in events:
            await write(event)
    except ClientDisconnect:
        raise
    except Exception as error:
        if not isinstance(error, EmuError):
            log.exception("A reply failed.")
        await write({"type": "error"} | as_api_error(error).body())
    await send({"type": "http.response.body", "body": b""})
