"""The address to listen on. It is taken before the model loads, so that a fault shows at once."""

import errno
import os
import socket

from emu_gen.errors import OptionError


def bind(host: str, port: int) -> socket.socket:
    """Not yet listening: while the model loads, callers are refused instead of kept waiting."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise OptionError("host", f"{host!r} is no address or name of this machine") from None
    family, kind, protocol, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
    bound = socket.socket(family, kind, protocol)
    if os.name == "posix":  # to restart at once. On Windows it would let two servers share a port
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind(address)
    except OSError as error:
        bound.close()
        option = "port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "host"
        cause = f"cannot listen on {host}, port {port} ({error.strerror}). Choose another."
        raise OptionError(option, cause) from None
    return bound


def url_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
