"""The life of the server: the engine on the main thread, HTTP on another, and how both end."""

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
from emu_gen.server.worker import Worker

log = logging.getLogger("emu_gen")

GRACE = 10  # seconds for the last replies to be read


@contextmanager
def listening(app: ASGIApp, bound: socket.socket, worker: Worker) -> Iterator[None]:
    """Serves HTTP on a thread of its own, from before the block to after it."""
    try:
        bound.listen(2048)
    except OSError as error:  # another server bound it while this one was loading
        raise OptionError("port", f"{error.strerror}. Choose another.") from None
    config = uvicorn.Config(
        app, log_level="warning", ws="none", server_header=False, timeout_graceful_shutdown=GRACE
    )
    server = uvicorn.Server(config)

    def serve() -> None:
        try:
            server.run([bound])
        finally:
            worker.stop(now=True)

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
def stopping_on_signals(worker: Worker) -> Iterator[None]:
    def stop(number: int, frame: FrameType | None) -> None:
        again = worker.stopping
        worker.stop(now=again)
        if not again:  # on a thread, since the signal may have interrupted a write to the log
            note = "Finishing the requests that were accepted. Signal again to stop at once."
            threading.Thread(target=log.info, args=[note]).start()

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
