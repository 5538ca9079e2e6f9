"""A bar for the rows of the pictures being drawn, with the rate and the time left."""

from collections.abc import Hashable

from emu_gen.io.progress import ProgressBar

_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n}/{total}{unit}, {rate_noinv_fmt}, {remaining} left"


class RowBar:
    def __init__(self, pictures: int) -> None:
        """`pictures` are expected in all, each of the first one's height. 0 counts one by one."""
        self._pictures = pictures
        self._bar: ProgressBar | None = None
        self._rows: dict[Hashable, int] = {}

    def update(self, picture: Hashable, rows: int, of: int, unit: str = "rows") -> None:
        if self._bar is None:
            self._bar = ProgressBar(
                desc="Drawing",
                total=of * max(self._pictures, 1),
                unit=f" {unit}",
                bar_format=_FORMAT,
                leave=False,
                smoothing=0.1,
            )
        added = rows - self._rows.get(picture, 0)
        self._rows[picture] = rows
        self._bar.total = max(self._bar.total or 0, self._bar.n + added + of - rows)
        self._bar.update(added)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self._rows = None, {}
