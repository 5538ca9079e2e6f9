"""The Ray actor that runs on each worker."""

import contextlib
import logging
import os
import socket
import sys
import time
from collections import deque
from collections.abc import Sequence
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

from emu_gen.batch import checks
from emu_gen.batch.adapters import VariedAdapter
from emu_gen.batch.folder import BatchFolder
from emu_gen.batch.layouts import BatchItem
from emu_gen.batch.rows import PromptRow
from emu_gen.errors import EmuError, InputError
from emu_gen.io import files
from emu_gen.messages import Message
from emu_gen.options import ModelOptions
from emu_gen.request import Request
from emu_gen.tables.rows import RowErrors

_REPLY_SECONDS = 1


class ActorReply(NamedTuple):
    node: str
    method: str | None
    value: Any = None
    error: EmuError | None = None
    notes: Sequence[tuple[int, Message]] = ()  # logging levels and messages


class BatchActor:
    def __init__(
        self,
        folder: BatchFolder,
        source: Path | str,
        inputs: list[Path],
        options: ModelOptions,
        environment: dict[str, str],
    ) -> None:
        """`inputs` are all the references and masks. `environment` has the driver's variables for
        the hub, and the node's own win over them."""
        os.environ.update(environment | dict(os.environ))
        self.folder, self.options = folder, options
        self._source, self._inputs = source, inputs
        self._items: deque[BatchItem] = deque()

    def call(self, method: str, *arguments: Any) -> ActorReply:
        """Errors and log messages go back in the reply, because a worker's output is not shown."""
        handler = BufferingHandler(sys.maxsize)
        for log in map(logging.getLogger, ("emu_gen", "vq_decoder")):
            log.handlers = [handler]
            log.setLevel(logging.INFO)
        try:
            value, failure = getattr(self, method)(*arguments), None
        except EmuError as error:
            value, failure = None, error
        notes = [(record.levelno, Message.of_record(record)) for record in handler.buffer]
        return ActorReply(socket.gethostname(), method, value, failure, notes)

    def check(self, rows: list[PromptRow]) -> checks.CheckedRows:
        """Every worker must be able to open every input. Each checks a share of the rows."""
        if self.folder.read_header() is None:
            raise InputError(
                f"{self.folder.header_file} is not there. Every node needs the output folder on "
                "a shared disk, at the same path."
            )
        self.folder.check_writable()
        for path in self._inputs:
            with contextlib.suppress(OSError), path.open("rb"):
                continue
            files.read_bytes(path)  # raises an error that names the cause
        return checks.check_rows(self.options, rows, self.folder.layout, RowErrors(self._source))

    def load(self, requests: list[Request], adapters: list[VariedAdapter | None]) -> int:
        """Returns the number of requests that share a pass."""
        from emu_gen.batch.worker import BatchWorker, load_pipeline

        pipeline, sets = load_pipeline(self.options, requests, adapters)
        self._worker = BatchWorker(pipeline, sets, self.folder)
        return pipeline.batch_size

    def advance(self, items: list[BatchItem]) -> list[tuple[str, str | None]]:
        """Queues the items, and works until one is finished. It also returns every second, so
        that the driver can stop the batch."""
        self._items += items
        queued = iter(lambda: self._items.popleft() if self._items else None, None)
        deadline = time.monotonic() + _REPLY_SECONDS
        while self._worker.fill(queued):
            if (outcomes := self._worker.step()) or time.monotonic() > deadline:
                return outcomes
        return []

    def close(self) -> None:
        self._worker.stop()
        self._worker.pipeline.close()
