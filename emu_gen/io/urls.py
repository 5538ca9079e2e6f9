"""The address of a server, and the environment variables that name it and hold its key."""

import ipaddress
import os
from typing import Any
from urllib.parse import urlsplit

from emu_gen.errors import InputError

SERVER_VARIABLE = "EMU_GEN_SERVER"
KEY_VARIABLE = "EMU_GEN_API_KEY"


def is_loopback(host: str) -> bool:
    """No name is looked up: one that resolves to loopback today need not tomorrow."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


def server_url(value: Any) -> str:
    """Reads an option. `http://` may be left out, and OpenAI's `/v1` may be left on."""
    text = str(value).strip()
    if "@" in text:  # this message does not quote it, since it may hold a password
        raise ValueError(f"must not hold a user name or a key. Set {KEY_VARIABLE} instead.")
    wrong = ValueError(f"must be a URL such as http://127.0.0.1:8000, not {text[:100]!r}")
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        has_address = parts.hostname and not parts.netloc.isdecimal() and parts.port != 0
    except ValueError:
        raise wrong from None
    is_plain = text.isprintable() and " " not in text and not (parts.query or parts.fragment)
    if parts.scheme not in ("http", "https") or not has_address or not is_plain:
        raise wrong
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def server_or_none(value: Any) -> str | None:
    return None if str(value).strip().lower() in ("", "none") else server_url(value)


def server_from_environment() -> str | None:
    try:
        return server_or_none(os.environ.get(SERVER_VARIABLE, ""))
    except ValueError as error:
        raise InputError(f"{SERVER_VARIABLE} {error}") from None


def is_on_this_machine(url: str) -> bool:
    return is_loopback(urlsplit(url).hostname or "")
