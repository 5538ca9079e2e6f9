"""Decides when to decode an unfinished picture. Each decode delays the passes of all callers."""

from collections.abc import Hashable
from dataclasses import dataclass

from PIL import Image

from emu_gen.pipeline import Progress

# The share of pass time that previews may take. With sending, their cost stays under a tenth.
SHARE = 0.06
MIN_ROWS = 2  # torch.compile specialises on a height of 1, which would cause another compile.
_BLANK = (128, 128, 128)


@dataclass(frozen=True)
class PartialImage:
    """The finished rows of a picture, decoded. `at` says how far the picture was."""

    key: Hashable
    at: Progress
    image: Image.Image

    def on_canvas(self) -> Image.Image:
        """At the size of the finished picture, and grey where it is still to be drawn."""
        if self.at.diagonals is not None:
            return self.image
        height = self.image.height // self.at.rows * self.at.grid.rows
        canvas = Image.new("RGB", (self.image.width, height), _BLANK)
        canvas.paste(self.image)
        return canvas


class PreviewBudget:
    """A token bucket of seconds: passes add to it, and previews take from it."""

    def __init__(self) -> None:
        self._credit = 0.0
        self._seconds_per_code = 0.0  # It is unknown until the first picture is finished.

    def earn(self, seconds: float) -> None:
        self._credit += SHARE * seconds

    def reset(self) -> None:
        """Called while nobody wants previews, so that the next caller starts from zero."""
        self._credit = 0.0

    def affords(self, codes: int) -> bool:
        return self._credit >= codes * self._seconds_per_code

    def measured(self, codes: int, seconds: float) -> None:
        """Takes the time of a finished picture. A preview's can include one-off set-up work."""
        self._seconds_per_code = seconds / codes

    def spend(self, seconds: float) -> None:
        self._credit -= seconds


def is_far_enough(at: Progress) -> bool:
    """A diagonal preview costs a whole decode, which is wasted on a small corner."""
    return at.done >= (MIN_ROWS if at.diagonals is None else at.total / 4)


def is_due(at: Progress, sent: int, wanted: int) -> bool:
    """Whether it is time for the next of `wanted` evenly spaced partial pictures."""
    return sent < wanted and at.done * (wanted + 1) >= (sent + 1) * at.total
