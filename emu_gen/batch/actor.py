"""A Ray worker's side. Its methods return their errors, so that the driver can word them once."""

import contextlib
import logging
import socket
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from emu_gen.batch.entries import Faults
from emu_gen.batch.folder import Folder
from emu_gen.batch.layouts import Item
from emu_gen.batch.rows import Row
from emu_gen.errors import EmuError, InputError
from emu_gen.io import files
from emu_gen.options import ModelOptions
from emu_gen.request import Request


@dataclass
class Reply:
    node: str
    value: Any = None
    error: EmuError | None = None
    notes: list[tuple[int, str]] = field(default_factory=list)  # with their logging levels


class _Notes(logging.Handler):
    """They travel with the reply, since a worker's own output is not shown."""

    def __init__(self, reply: Reply) -> None:
        super().__init__()
        self._reply = reply

    def emit(self, record: logging.LogRecord) -> None:
        self._reply.notes.append((record.levelno, record.getMessage()))


class Actor:
    def __init__(self, folder: Folder, options: ModelOptions, metadata: bool) -> None:
        self.folder, self.options, self.metadata = folder, options, metadata
        self._items: deque[Item] = deque()
        self._close: Callable[[], None] = lambda: None

    def call(self, method: str, *arguments: Any) -> Reply:
        reply = Reply(socket.gethostname())
        for log in map(logging.getLogger, ("emu_gen", "vq_decoder")):
            log.handlers = [_Notes(reply)]
            log.setLevel(logging.INFO)
        try:
            reply.value = getattr(self, method)(*arguments)
        except EmuError as error:
            reply.error = error
        return reply

    def check(self, source: Path, references: list[Path], rows: list[Row]) -> Any:
        """Every worker must be able to open every reference. Each plans a share of the rows."""
        if self.folder.read_header() is None:
            raise InputError(
                f"{self.folder.header_file} is not there. Every node needs the output folder on "
                "a shared disk, at the same path."
            )
        self.folder.check_writable()
        for path in references:
            with contextlib.suppress(OSError), path.open("rb"):
                continue
            files.read_bytes(path)  # says why

        from emu_gen.batch.checks import inspect_model, survey_rows

        model = inspect_model(self.options)
        return survey_rows(model, rows, self.folder.layout, Faults(source))

    def load(self, requests: list[Request]) -> int:
        """Returns the requests that share a pass."""
        from emu_gen.batch.worker import Worker
        from emu_gen.pipeline import Pipeline

        pipeline = Pipeline.load(self.options, requests)
        self._worker, self._close = Worker(pipeline, self.folder, self.metadata), pipeline.close
        return pipeline.batch_size

    def advance(self, items: list[Item]) -> Any:
        self._items += items
        return self._worker.advance(self._take())

    def _take(self) -> Iterator[Item]:
        while self._items:
            yield self._items.popleft()

    def close(self) -> None:
        self._close()
