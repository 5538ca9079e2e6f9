"""Checks access, adds security headers, and counts requests."""

import logging
import time

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from emu_gen.errors import EmuError
from emu_gen.server.access import AccessPolicy
from emu_gen.server.metrics import ServerMetrics
from emu_gen.server.replies import error_reply

log = logging.getLogger("emu_gen")

CLIENT_CLOSED = 499  # nginx's status for a caller who hung up. It appears only in the metrics.
COUNTED = ("/v1/images/generations", "/v1/images/edits", "/v1/answers")
_HEADERS = [
    # The page loads nothing from other hosts, and runs no inline code.
    (
        b"content-security-policy",
        b"default-src 'self'; img-src 'self' data: blob:; base-uri 'none'; frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
]


class GuardMiddleware:
    def __init__(self, app: ASGIApp, access: AccessPolicy, metrics: ServerMetrics) -> None:
        self._app, self._access, self._metrics = app, access, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        began, status, headers = time.perf_counter(), None, Headers(scope=scope)

        async def answer(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        try:
            self._access.check(scope["method"], scope["path"], headers)
            await self._app(scope, receive, answer)
        except ClientDisconnect:
            status = CLIENT_CLOSED
        except Exception as error:
            if status is not None:
                raise
            if not isinstance(error, EmuError):
                log.exception("A request failed.")
            await error_reply(error)(scope, receive, answer)
        finally:
            if (route := scope["path"]) in COUNTED:
                self._metrics.requests.labels(route, str(status or CLIENT_CLOSED)).inc()
                self._metrics.request_seconds.labels(route).observe(time.perf_counter() - began)
