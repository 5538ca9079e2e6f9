"""The socket to listen on. It is bound before the model loads, so a bad address fails at once."""

import errno
import os
import socket

from emu_gen.errors import OptionError


def bind(host: str, port: int) -> socket.socket:
    """The socket does not listen yet, so connections are refused while the model loads."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise OptionError("host", f"{host!r} is not an address or a name of this machine") from None
    family, kind, protocol, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
    bound = socket.socket(family, kind, protocol)
    if os.name == "posix":
        # This allows an immediate restart. On Windows it would let two servers share a port.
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
