"""What a run shows while it works, and what it has done when it ends."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator

from tqdm import tqdm

from emu_gen.batch.batch import Batch
from emu_gen.batch.report import write_report
from emu_gen.errors import EmuError
from emu_gen.io.signals import deferring_interrupts

log = logging.getLogger("emu_gen")

_LOG_SECONDS = 30  # between lines of progress, where there is no terminal for a bar
_REPORT_SECONDS = 60
_REPORT_SHARE = 0.01  # of the time. A report reads every record, and the engine waits meanwhile


class BatchProgress:
    def __init__(self, batch: Batch, total: int) -> None:
        self.total, self.made, self.failed = total, 0, 0
        self._batch = batch
        self._bar: tqdm | None = None
        self._began = self._logged = time.monotonic()
        self._next_report = self._began + _REPORT_SECONDS

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        """A run that is stopped still leaves a report of what it made."""
        self._began = self._logged = time.monotonic()
        if sys.stderr.isatty():
            self._bar = tqdm(desc="Batch", total=self.total, leave=False, smoothing=0.02)
        try:
            yield
        except BaseException:
            # The cause of the stop matters more than an error here.
            with contextlib.suppress(EmuError), deferring_interrupts():
                write_report(self._batch, final=False)
            raise
        finally:
            if self._bar is not None:
                self._bar.close()

    def add(self, name: str, failure: str | None) -> None:
        if failure is None:
            self.made += 1
        else:
            self.failed += 1
            log.warning("%s failed: %s", name, failure)
        if self._bar is not None:
            self._bar.update()
        elif (now := time.monotonic()) > self._logged + _LOG_SECONDS:
            self._logged, ended = now, self.made + self.failed
            log.info("%s", tqdm.format_meter(ended, self.total, now - self._began, 0, "Batch"))
        if (began := time.monotonic()) > self._next_report:
            write_report(self._batch, final=False)
            cost = time.monotonic() - began
            self._next_report = began + max(_REPORT_SECONDS, cost / _REPORT_SHARE)
