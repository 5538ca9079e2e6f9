"""The life of a rank above 0: it calls what rank 0 sends, and prints and writes nothing.

Loads no torch before the first order, so that it already watches rank 0 during that import.
"""

import logging
import os
import pickle
import socket
import sys
import threading
import time
import traceback
from queue import SimpleQueue

from emu_gen.errors import EmuError
from emu_gen.parallel.link import GOODBYE, Fault, Link, Note, Reply


class _Forward(logging.Handler):
    def __init__(self, link: Link) -> None:
        super().__init__(logging.WARNING)
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        self._link.send(Note(record.levelno, record.getMessage()))


def follow(link: Link) -> None:
    """Returns after rank 0's goodbye. If rank 0 goes without one, the process ends at once."""
    orders: SimpleQueue[bytes] = SimpleQueue()
    listener = threading.Thread(target=_listen, args=(link, orders), daemon=True)
    listener.start()
    log = logging.getLogger("emu_gen")
    log.handlers, log.propagate = [_Forward(link)], False
    try:
        _obey(link, orders)
    except Exception as error:
        link.send(Fault(_portable(error)))
        # Dying now would make the other ranks fail too, and torchrun stop rank 0 before it speaks.
        listener.join()
        os._exit(0)


def _listen(link: Link, orders: SimpleQueue[bytes]) -> None:
    """On a thread of its own, since the main one may be inside a collective that never ends."""
    for frame in link.frames():
        orders.put(frame)
        if frame == GOODBYE:
            return
    os._exit(0)  # the failure is rank 0's to report


def _obey(link: Link, orders: SimpleQueue[bytes]) -> None:
    rank = pickle.loads(orders.get())
    for frame in iter(orders.get, GOODBYE):
        step, arguments, wants_reply = pickle.loads(frame)
        value = step(rank, *arguments)
        if wants_reply:
            link.send(Reply(value))
    rank.leave()


def _portable(error: Exception) -> Exception:
    """An error that rank 0 can unpickle, and whose message says all that is known."""
    from vq_decoder.compiling import first_line
    from vq_decoder.memory import is_out_of_memory

    if isinstance(error, EmuError):
        return error
    if is_out_of_memory(error):
        return MemoryError()
    time.sleep(0.5)  # if another rank's death broke a collective, that news should arrive first
    portable = EmuError(first_line(error))
    portable.add_note("".join(traceback.format_exception(error)))
    return portable


if __name__ == "__main__":
    follow(Link(socket.socket(fileno=int(sys.argv[1]))))
    os._exit(0)
