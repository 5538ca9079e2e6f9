"""What every request passes through: the access check, the reply to a failure, and the log."""

import logging
import secrets
import time
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.types import Message as AsgiMessage

from emu_gen.errors import EmuError
from emu_gen.messages import Message
from emu_gen.server.access import AccessPolicy
from emu_gen.server.errors import ApiError, as_api_error
from emu_gen.server.metrics import ServerMetrics
from emu_gen.server.replies import json_reply, send_event

log = logging.getLogger("emu_gen.requests")

CLIENT_CLOSED = 499  # nginx's status for a caller who hung up
COUNTED = ("/v1/images/generations", "/v1/images/edits", "/v1/answers")
# Monitors poll these, and each visit loads dozens of the page's files. Only failures are logged.
_QUIET = ("/health", "/metrics", "/page/")
_HEADERS = [
    # The page loads nothing from other hosts, and runs no inline code.
    (
        b"content-security-policy",
        b"default-src 'self'; img-src 'self' data: blob:; base-uri 'none'; frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
]


@dataclass
class _Outcome:
    id: str = field(default_factory=lambda: f"req_{secrets.token_hex(8)}")
    status: int | None = None  # that was sent. A stream sends 200, and can still fail.
    error: ApiError | None = None


class GuardMiddleware:
    def __init__(self, app: ASGIApp, access: AccessPolicy, metrics: ServerMetrics) -> None:
        self._app, self._access, self._metrics = app, access, metrics
        # It is outside the access check, because a browser's preflight carries no key, and so
        # that a page can read errors too. Browsers are not allowed to add a saved password.
        self._cors = CORSMiddleware(
            self._guarded,
            allow_origins=access.origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("X-Request-Id", "Retry-After"),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        began, outcome = time.perf_counter(), _Outcome()

        async def answer(message: AsgiMessage) -> None:
            if message["type"] == "http.response.start":
                outcome.status = message["status"]
                own = [*_HEADERS, (b"x-request-id", outcome.id.encode())]
                message["headers"] = [*message.get("headers", ()), *own]
            await send(message)

        try:
            await self._cors({**scope, "outcome": outcome}, receive, answer)
        except ClientDisconnect:
            outcome.error = ApiError(CLIENT_CLOSED, "hung_up", "the caller hung up")
        finally:
            self._record(scope, outcome, time.perf_counter() - began)

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        outcome: _Outcome = scope["outcome"]
        try:
            self._access.check(scope["method"], scope["path"], Headers(scope=scope))
            await self._app(scope, receive, send)
        except ClientDisconnect:
            raise
        except Exception as raised:
            if not isinstance(raised, EmuError):
                log.exception("%s failed.", outcome.id)
            error = outcome.error = as_api_error(raised)
            if outcome.status is None:
                await _error_reply(error, scope["path"])(scope, receive, send)
            else:
                await send_event(send, {"type": "error", **error.body()}, last=True)

    def _record(self, scope: Scope, outcome: _Outcome, seconds: float) -> None:
        route, error = scope["path"], outcome.error
        status = error.status if error else outcome.status or CLIENT_CLOSED
        if route in COUNTED:
            self._metrics.requests.labels(route, str(status)).inc()
            self._metrics.request_seconds.labels(route).observe(seconds)
        if status < 400 and route.startswith(_QUIET):
            return
        line = f"{outcome.id} {scope['method']} {quote(route[:100])} {status} {seconds:.2f} s"
        if error is None:
            log.info(line)
        elif status < 500:  # The message of a refusal can quote what the caller sent.
            log.info(f"{line} {error.code}")
        else:
            log.warning(Message(f"{line} {error.code}: ", error.message))


def _error_reply(error: ApiError, path: str) -> Response:
    if path == "/":  # A person reads this one, in place of the page.
        return PlainTextResponse(error.body()["error"]["message"], error.status, error.headers)
    return json_reply(error.body(), error.status, error.headers)
