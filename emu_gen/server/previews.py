"""When to decode the rows so far. Every such decode holds up the passes of all callers."""

from collections.abc import Hashable
from dataclasses import dataclass

from PIL import Image

from emu_gen.pipeline import Rows

# Of the time in passes. The limit is a tenth, and the rest is for sending the previews.
SHARE = 0.06
FEWEST_ROWS = 2  # torch.compile treats a height of 1 as a case of its own, and would compile again
_BLANK = (128, 128, 128)


@dataclass(frozen=True)
class Partial:
    """The rows that `at` counts, as a picture of their own height."""

    key: Hashable
    at: Rows
    image: Image.Image

    def on_canvas(self) -> Image.Image:
        """At the size of the finished picture, and grey where it is still to be drawn."""
        height = self.image.height // self.at.rows * self.at.grid.rows
        canvas = Image.new("RGB", (self.image.width, height), _BLANK)
        canvas.paste(self.image)
        return canvas


class Ration:
    """Passes earn time for previews, and a preview waits until its cost is earned."""

    def __init__(self) -> None:
        self._credit = 0.0
        self._seconds_per_code = 0.0  # not known before the first picture is finished

    def earn(self, seconds: float) -> None:
        self._credit += SHARE * seconds

    def reset(self) -> None:
        """No one is watching. The next one inherits neither savings nor a debt."""
        self._credit = 0.0

    def affords(self, codes: int) -> bool:
        return self._credit >= codes * self._seconds_per_code

    def measured(self, codes: int, seconds: float) -> None:
        """From a finished picture. A preview's time can hold the set-up for a new height."""
        self._seconds_per_code = seconds / codes

    def spend(self, seconds: float) -> None:
        self._credit -= seconds


def is_due(at: Rows, sent: int, wanted: int) -> bool:
    """Whether the next of `wanted` evenly spaced partial pictures is reached."""
    return sent < wanted and at.rows * (wanted + 1) >= (sent + 1) * at.grid.rows
