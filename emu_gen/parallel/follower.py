"""The main loop of a rank above 0. It runs the steps that rank 0 sends, and prints nothing.

It loads no torch before the first step, so it notices rank 0's death even during that import.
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
from emu_gen.messages import Message
from emu_gen.parallel.link import END_OF_GROUP, Link, LogLine, StepResult


class _LogToRank0(logging.Handler):
    def __init__(self, link: Link) -> None:
        super().__init__(logging.WARNING)
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        self._link.send(LogLine(record.levelno, Message.of_record(record)))


def follow(link: Link) -> None:
    """Returns at `END_OF_GROUP`. If the link closes before that, the process exits at once."""
    frames: SimpleQueue[bytes] = SimpleQueue()
    reader = threading.Thread(target=_read, args=(link, frames), daemon=True)
    reader.start()
    log = logging.getLogger("emu_gen")
    log.handlers, log.propagate = [_LogToRank0(link)], False
    try:
        rank = pickle.loads(frames.get())
        for frame in iter(frames.get, END_OF_GROUP):
            step, arguments, wants_result = pickle.loads(frame)
            value = step(rank, *arguments)
            if wants_result:
                link.send(StepResult(value))
        rank.leave()
    except Exception as error:
        link.send(_picklable(error))
        # Wait for rank 0. If this rank exited first, torchrun could stop it before it reports.
        reader.join()
        os._exit(0)


def _read(link: Link, frames: SimpleQueue[bytes]) -> None:
    """Runs on its own thread, since the main one may be inside a collective that never ends."""
    for frame in link.frames():
        frames.put(frame)
        if frame == END_OF_GROUP:
            return
    os._exit(0)  # rank 0 reports the failure and sets the exit status


def _picklable(error: Exception) -> Exception:
    """An error that rank 0 can unpickle. An unexpected one carries its traceback as a note."""
    from vq_decoder.compiling import first_line
    from vq_decoder.memory import is_out_of_memory

    if isinstance(error, EmuError):
        return error
    if is_out_of_memory(error):
        return MemoryError()
    time.sleep(0.5)  # if another rank's death broke a collective, rank 0 should see that first
    picklable = EmuError(first_line(error))
    picklable.add_note("".join(traceback.format_exception(error)))
    return picklable


if __name__ == "__main__":
    follow(Link(socket.socket(fileno=int(sys.argv[1]))))
    os._exit(0)
