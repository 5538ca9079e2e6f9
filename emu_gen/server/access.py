"""Who may call: the API key, and the checks that keep other web sites from using this server."""

import base64
import hmac
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from emu_gen.errors import OptionError
from emu_gen.io.urls import KEY_VARIABLE, is_loopback
from emu_gen.messages import Message, Option
from emu_gen.server.errors import ApiError

_PAGE_NEEDS_KEY = (
    "This page needs the server's API key. Reload it, and give the key as the password, with any "
    "user name."
)
_DEFAULT_PORTS = (("http", ":80"), ("https", ":443"))


@dataclass(frozen=True)
class AccessPolicy:
    key: str | None = field(default=None, repr=False)
    any_host: bool = False  # whether the Host header may name something other than loopback
    origins: Collection[str] = ()  # other sites whose pages may call, as `read_origins` gives them

    @classmethod
    def for_host(
        cls, host: str, key: str | None, without_key: bool = False, origins: Collection[str] = ()
    ) -> "AccessPolicy":
        if key is not None and without_key:
            raise OptionError(
                "no_api_key", "a key is set too, by ", Option("api_key"), f" or {KEY_VARIABLE}"
            )
        if key is not None and not re.fullmatch(r"[!-~]+", key):
            raise OptionError("api_key", "must be ASCII letters, digits or signs, with no spaces")
        if key is None and not without_key and not is_loopback(host):
            raise OptionError(
                "host",
                f"{host} can be reached from other machines, so it needs a key. Set "
                f"{KEY_VARIABLE} or ",
                Option("api_key"),
                ", or let everyone in with ",
                Option("api_key", False),
                ".",
            )
        return cls(key, key is not None or without_key, origins)

    def check(self, method: str, path: str, headers: Mapping[str, str]) -> None:
        """Raises unless the request is allowed. Header names must be in lower case."""
        if not self.any_host and not is_loopback(_host_name(headers.get("host", "localhost"))):
            # This stops DNS rebinding: another site can point its own name at 127.0.0.1, and its
            # requests then pass the same-origin check below.
            raise ApiError(
                403,
                "host_not_allowed",
                "with no API key, the server answers only as localhost or 127.0.0.1. Behind a "
                "proxy, start it with `emu-gen serve --api-key KEY`, or with `--no-api-key`.",
            )
        if headers.get("origin") not in self.origins and _is_cross_site(method, headers):
            cause = "pages of other sites may call this server only if it is started with "
            raise ApiError(403, "origin_not_allowed", Message(cause, Option("allow_origin")))
        if self.key is None or path == "/health":
            return
        if not hmac.compare_digest(_sent_key(headers.get("authorization", "")), self.key.encode()):
            # A Basic challenge makes a browser ask for the key and send it with later requests.
            scheme = "Bearer" if path.startswith("/v1/") else 'Basic realm="emu-gen"'
            cause = "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            message = _PAGE_NEEDS_KEY if path == "/" else cause
            raise ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": scheme})


def read_origins(value: Any) -> tuple[str, ...]:
    """Reads `allow_origin`, one site or a list. Each is spelled as browsers send it."""
    return tuple(map(_origin, value if isinstance(value, list) else [value]))


def _origin(value: Any) -> str:
    # `*` and `null` do not match. Either would let every site use a server that has no key.
    site = r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[1-9][0-9]{0,4})?/?"
    if not (found := re.fullmatch(site, str(value).strip().lower())):
        raise ValueError(
            "must be one site's scheme, host and port, in ASCII and with no path, such as "
            f"https://example.com or http://localhost:5173, not {str(value)[:100]!r}"
        )
    scheme, host, port = found.groups("")
    return f"{scheme}://{host}{'' if (scheme, port) in _DEFAULT_PORTS else port}"


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _is_cross_site(method: str, headers: Mapping[str, str]) -> bool:
    """Any web page can post a form to this server, and the browser adds the saved password."""
    if method == "GET" and headers.get("sec-fetch-dest") == "document":
        return False  # The user followed a link to the page.
    # Sec-Fetch-Site comes first, because it stays correct behind a proxy that rewrites Host.
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    if (origin := headers.get("origin")) is None:
        return False
    return origin.partition("://")[2].lower() != headers.get("host", "").lower()


def _sent_key(authorization: str) -> bytes:
    """The bearer token, or the password of Basic authentication."""
    scheme, _, value = authorization.partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode()
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""
