"""Sends JSON and server-sent events, and notices when a caller hangs up."""

import asyncio
import base64
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, TypeVar

from PIL.Image import Image
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from emu_gen.media.colours import flattened
from emu_gen.media.metadata import Settings, picture_bytes
from emu_gen.media.pictures import TakesNotes, ignore
from emu_gen.server.fields import ApiOptions

KEEP_ALIVE = 15  # seconds between comments on an idle stream, which proxies would otherwise close
UNREAD = 60  # seconds that a caller may leave a stream unread before it counts as hanging up
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # Without this, nginx buffers the events.
]

T = TypeVar("T")
Events = AsyncIterator[Mapping[str, Any] | None]  # None is sent as a keep-alive comment.


def json_reply(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # The JSON is ASCII, because a message may quote a lone surrogate, which UTF-8 cannot encode.
    return Response(json.dumps(body), status, headers, "application/json")


async def encoded(
    image: Image, options: ApiOptions, settings: Settings | None = None, note: TakesNotes = ignore
) -> str:
    def encode() -> str:
        compression, kept = options.output_compression, settings if options.metadata else None
        quality = {} if compression is None else {"quality": compression}
        shown = flattened(image) if options.opaque and image.has_transparency_data else image
        data = picture_bytes(shown, options.output_format, kept, note=note, **quality)
        return base64.b64encode(data).decode()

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
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    async for event in events:
        await send_event(send, event)
    await send({"type": "http.response.body", "body": b""})


async def send_event(send: Send, event: Mapping[str, Any] | None, last: bool = False) -> None:
    text = f"event: {event['type']}\ndata: {json.dumps(event)}" if event else ": waiting"
    message = {"type": "http.response.body", "body": f"{text}\n\n".encode(), "more_body": not last}
    try:
        async with asyncio.timeout(UNREAD):
            await send(message)
    except TimeoutError:
        raise ClientDisconnect from None
