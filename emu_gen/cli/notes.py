"""The library's notes, on standard error."""

import logging
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from emu_gen.io.terminal import printable
from emu_gen.messages import Message, as_flag


class _Notes(logging.Handler):
    """Says each thing once, however many requests it is true of."""

    def __init__(self) -> None:
        super().__init__()
        self._recent: deque[str] = deque(maxlen=100)

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        text = (
            record.msg.render(as_flag) if isinstance(record.msg, Message) else self.format(record)
        )
        if (note := printable(text)) not in self._recent:
            self._recent.append(note)
            tqdm.write(note, file=sys.stderr)  # above a progress bar, not through it


@contextmanager
def showing_notes() -> Iterator[None]:
    handler = _Notes()
    levels = {log: log.level for log in map(logging.getLogger, ("emu_gen", "vq_decoder"))}
    for log in levels:
        log.addHandler(handler)
        log.setLevel(logging.INFO)
    try:
        yield
    finally:
        for log, level in levels.items():
            log.removeHandler(handler)
            log.setLevel(level)
