"""Starts and stops the server. The engine runs on the main thread, and HTTP on another."""

import logging
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from emu_gen.errors import EmuError, OptionError
from emu_gen.io.windows import IS_WINDOWS
from emu_gen.server.engine_loop import EngineLoop

log = logging.getLogger("emu_gen")

GRACE = 10  # seconds for the last replies to be read


@contextmanager
def listening(app: ASGIApp, bound: socket.socket, engine: EngineLoop) -> Iterator[None]:
    """Serves HTTP on another thread for the duration of the block."""
    try:
        bound.listen(2048)
    except OSError as error:  # Another server took the port while the model was loading.
        raise OptionError("port", f"{error.strerror}. Choose another.") from None
    config = uvicorn.Config(
        app, log_level="warning", ws="none", server_header=False, timeout_graceful_shutdown=GRACE
    )
    if IS_WINDOWS:  # Its default loop stops listening if one caller hangs up while it is accepted.
        config.loop = "asyncio:SelectorEventLoop"
    server = uvicorn.Server(config)

    def serve() -> None:
        try:
            server.run([bound])
        finally:
            engine.stop(now=True)

    thread = threading.Thread(target=serve, name="emu-gen-http", daemon=True)
    thread.start()
    try:
        while thread.is_alive() and not server.started:
            thread.join(0.02)
        if thread.is_alive():
            yield
        if not thread.is_alive():
            raise EmuError("the HTTP server failed. See above.")
    finally:
        server.should_exit = True
        thread.join(2 * GRACE)


@contextmanager
def stopping_on_signals(engine: EngineLoop) -> Iterator[None]:
    def stop(number: int, frame: FrameType | None) -> None:
        again = engine.stopping
        engine.stop(now=again)
        if not again:
            # Log from another thread, since the signal may have interrupted a write to the log.
            note = "Finishing the requests that were accepted. Signal again to stop at once."
            threading.Thread(target=log.info, args=[note]).start()

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
