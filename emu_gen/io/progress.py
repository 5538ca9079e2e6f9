"""Progress on standard error: a bar in a terminal, and a plain line now and then in a log."""

import sys
import time
from typing import Any

from tqdm import tqdm

LOG_SECONDS = 30  # between two lines in a log


class ProgressBar(tqdm):
    """Takes tqdm's arguments."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._in_log, self._logged = not sys.stderr.isatty(), time.monotonic()
        if self._in_log:  # tqdm would end a bar that it leaves with a line break of its own.
            options |= {"leave": False, "ascii": " #"}
        super().__init__(*arguments, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        """Returns whether a bar was drawn. An empty `msg` erases it."""
        if not self._in_log:
            return bool(super().display(msg, pos))
        if msg is None and (now := time.monotonic()) >= self._logged + LOG_SECONDS:
            self._logged = now
            print(self, file=sys.stderr, flush=True)
        return False

    def clear(self, nolock: bool = False) -> None:
        if not self._in_log:
            super().clear(nolock)
