"""HTTP with one server. Every failure becomes one of our errors, with a message of one line."""

import json
import logging
import re
import time
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import httpx2

from emu_gen.client.messages import read_error, to_fields
from emu_gen.errors import EmuError, InputError, OptionError
from emu_gen.io.files import MIB
from emu_gen.io.urls import KEY_VARIABLE, is_on_this_machine
from emu_gen.request import Request

log = logging.getLogger("emu_gen")

_CONNECT_SECONDS = 10
_SILENT_SECONDS = 300  # A stream has a comment every 15 s, but planning comes before the stream.
_RETRY_TICK = 0.25  # seconds


class KeyRefusedError(InputError):
    """The server wants a key, or another one."""


class ServedModel(NamedTuple):
    """What the client needs of an entry in `/v1/models`."""

    id: str
    options: dict[str, Any]
    vq: str
    adapters: list[dict[str, Any]]
    limits: dict[str, int]


class ServerConnection:
    def __init__(self, url: str, key: str | None, on_wait: Callable[[], None]) -> None:
        """`on_wait` is called now and then while nothing happens. It may raise, to stop."""
        self.url, self._on_wait = url, on_wait
        self._key = key = (key or "").strip()
        if not re.fullmatch(r"[!-~]*", key):  # httpx2's own message would show the key
            raise OptionError("api_key", "must be ASCII letters, digits or signs, with no spaces")
        self._http = httpx2.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx2.Timeout(_SILENT_SECONDS, connect=_CONNECT_SECONDS),
            trust_env=not is_on_this_machine(url),  # a proxy would reach its own loopback
        )

    def close(self) -> None:
        self._http.close()

    def describe_models(self) -> list[ServedModel]:
        """The loaded model, and then that model under each adapter which the server offers."""
        try:
            response = self._http.get(f"{self.url}/v1/models", timeout=_CONNECT_SECONDS)
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            raise InputError(
                f"cannot reach the server at {self.url} ({_cause(error)}). Check the address, or "
                "start one with `emu-gen serve`."
            ) from None
        if response.status_code in (401, 403, 503):
            raise self._refusal(response)
        try:
            loaded, *adapted = response.json()["data"]
            return [
                ServedModel(*(one[name] for name in ServedModel._fields))
                for one in (loaded, *adapted)
            ]
        except (ValueError, TypeError, LookupError):
            raise InputError(
                f"{self.url} is not an emu-gen server, or runs an older release. Check the "
                "address, or upgrade the server."
            ) from None

    def answers(
        self, request: Request, extra: dict[str, Any], max_bytes: int
    ) -> Generator[dict[str, Any], None, None]:
        """The events of one request to `/v1/answers`. Closing the generator cancels it."""
        if len(body := json.dumps(to_fields(request) | extra).encode()) > max_bytes:
            raise OptionError(
                "images",
                f"the pictures make a request of {len(body) / MIB:.0f} MiB, and a server's "
                f"limit is {max_bytes // MIB} MiB. Scale them down, or save them as JPEG.",
            )
        url, headers = f"{self.url}/v1/answers", {"Content-Type": "application/json"}
        try:
            while True:
                with self._http.stream("POST", url, content=body, headers=headers) as response:
                    if response.status_code == 200:
                        yield from self._events(response, request)
                        return
                    response.read()
                if response.status_code != 429:
                    raise self._refusal(response, request)
                self._wait(response.headers.get("Retry-After", ""))
        except httpx2.HTTPError as error:
            raise self.lost(_cause(error)) from None

    def lost(self, cause: str) -> EmuError:
        return EmuError(f"the connection to {self.url} was lost ({cause})")

    def _events(
        self, response: httpx2.Response, request: Request
    ) -> Generator[dict[str, Any], None, None]:
        # Not httpx2's EventSource, which hides the comments that mark time in a queue.
        for line in response.iter_lines():
            self._on_wait()
            if line.startswith("data: "):
                event = json.loads(line.removeprefix("data: "))
                if event["type"] == "error":
                    raise read_error(event["error"], request)
                yield event

    def _wait(self, retry_after: str) -> None:
        log.info("The server is busy. Waiting for a place in its queue.")
        seconds = min(int(retry_after), 60) if retry_after.isdecimal() else 5
        for _ in range(max(round(seconds / _RETRY_TICK), 1)):
            self._on_wait()
            time.sleep(_RETRY_TICK)

    def _refusal(self, response: httpx2.Response, request: Request | None = None) -> EmuError:
        if response.status_code == 401:
            problem = "refused the API key" if self._key else "needs an API key"
            return KeyRefusedError(
                f"the server at {self.url} {problem}. Set {KEY_VARIABLE} to its key."
            )
        try:
            return read_error(response.json()["error"], request)
        except (ValueError, TypeError, LookupError):  # such as a proxy's error page
            return EmuError(f"{self.url} answered {response.status_code} {response.reason_phrase}")


def _cause(error: Exception) -> str:
    if isinstance(error, httpx2.TimeoutException):
        return "no answer in time"
    text = re.sub(r"^\[(Errno|WinError) -?\d+\] ", "", " ".join(str(error).split())).rstrip(".")
    return text[:1].lower() + text[1:] or type(error).__name__
