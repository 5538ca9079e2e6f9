"""When a preview is worth its time, and how to show one. Each delays the passes of all requests."""

from PIL import Image

from emu_gen.pipeline.events import Progress

# The share of pass time that previews may take. With sending, their cost stays under a tenth.
SHARE = 0.06
UNDRAWN = (128, 128, 128)
_FEWEST_ROWS = 2  # torch.compile specialises on a height of 1, which would cause another compile.


class PreviewBudget:
    """A token bucket of seconds: passes add to it, and previews take from it."""

    def __init__(self) -> None:
        self._credit = 0.0
        self._seconds_per_code = 0.0  # It is unknown until the first picture is finished.

    def earn(self, seconds: float) -> None:
        self._credit += SHARE * seconds

    def reset(self) -> None:
        """Call it while nobody wants previews, so that the next to want them starts from zero."""
        self._credit = 0.0

    def affords(self, at: Progress) -> bool:
        codes = at.rows * at.grid.columns if at.diagonals is None else at.grid.codes
        return self._credit >= codes * self._seconds_per_code

    def measured(self, codes: int, seconds: float) -> None:
        """Takes the time of a finished picture. A preview's can include one-off set-up work."""
        self._seconds_per_code = seconds / codes

    def spend(self, seconds: float) -> None:
        self._credit -= seconds


def is_worth_showing(at: Progress) -> bool:
    """A diagonal preview costs a whole decode, which is wasted on a small corner."""
    return (_FEWEST_ROWS if at.diagonals is None else at.total / 4) <= at.done < at.total


def at_full_size(preview: Image.Image, at: Progress) -> Image.Image:
    """The preview at the size of the finished picture, grey where that is still to be drawn."""
    canvas = Image.new("RGB", at.grid.pixels(preview.width // at.grid.columns), UNDRAWN)
    canvas.paste(preview)
    return canvas
