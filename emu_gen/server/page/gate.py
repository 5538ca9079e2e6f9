"""The few routes of Gradio that the page needs. The rest are shut.

Among those are `file=` and `proxy=`, which open the path or fetch the URL that a request names.
This is a list of what is open, so a route that a later Gradio adds is shut too.
"""

import json
import re
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from emu_gen.io.files import MIB
from emu_gen.server.errors import ApiError

_OWN_FILE = r"/(assets|static|svelte)(/[\w@-][\w@.-]*)+"  # of Gradio's package, and no `..`
_PLAIN = re.compile(rf"/|/config|/theme\.css|/favicon\.ico|/manifest\.json|{_OWN_FILE}", re.ASCII)
_EVENTS, _JOIN = "/gradio_api/queue/data", "/gradio_api/queue/join"


class Gate:
    def __init__(self, gradio: ASGIApp) -> None:
        self._gradio = gradio

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path = scope.get("method"), scope["path"]
        if method in ("GET", "HEAD") and _PLAIN.fullmatch(path):
            scope = {**scope, "query_string": b""}  # `deep_link` names a file
        elif (method, path) == ("POST", _JOIN):
            receive = await _checked(Request(scope, receive))
        elif (method, path) != ("GET", _EVENTS):
            raise HTTPException(404)
        await self._gradio(scope, receive, send)


async def _checked(request: Request) -> Receive:
    """Gradio opens or downloads any object with a `path` in an event, whichever input holds it."""
    if len(body := await request.body()) > MIB:
        raise ApiError(413, "request_too_large", "the page's inputs are larger than 1 MiB")
    try:
        json.loads(body, object_hook=_no_file)
    except (ValueError, RecursionError):
        raise ApiError(400, "invalid_json", "the body is not JSON") from None
    unread = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return unread.pop() if unread else await request.receive()

    return receive


def _no_file(given: dict[str, Any]) -> dict[str, Any]:
    if "path" in given or "url" in given:
        raise ApiError(400, "unsupported_value", "the server fetches no URL and opens no path")
    return given
