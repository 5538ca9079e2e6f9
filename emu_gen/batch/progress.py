"""What a run shows while it works, and what it has done when it ends."""

import contextlib
import logging
import time
from collections.abc import Iterator

from emu_gen.batch.batch import Batch
from emu_gen.batch.report import write_report
from emu_gen.errors import EmuError
from emu_gen.io.progress import ProgressBar
from emu_gen.io.signals import deferring_interrupts

log = logging.getLogger("emu_gen")

_REPORT_SECONDS = 60
_REPORT_SHARE = 0.01  # of the time. A report reads every record, and the engine waits meanwhile


class BatchProgress:
    def __init__(self, batch: Batch, total: int) -> None:
        self.total, self.made, self.failed = total, 0, 0
        self._batch = batch
        self._bar: ProgressBar | None = None
        self._next_report = time.monotonic() + _REPORT_SECONDS

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        """A run that is stopped still leaves a report of what it made."""
        self._bar = ProgressBar(desc="Batch", total=self.total, leave=False, smoothing=0.02)
        try:
            yield
        except BaseException:
            # The cause of the stop matters more than an error here.
            with contextlib.suppress(EmuError), deferring_interrupts():
                write_report(self._batch, final=False)
            raise
        finally:
            self._bar.close()

    def add(self, name: str, failure: str | None) -> None:
        if failure is None:
            self.made += 1
        else:
            self.failed += 1
            log.warning("%s failed: %s", name, failure)
        if self._bar is not None:
            self._bar.update()
        if (began := time.monotonic()) > self._next_report:
            write_report(self._batch, final=False)
            cost = time.monotonic() - began
            self._next_report = began + max(_REPORT_SECONDS, cost / _REPORT_SHARE)
