"""What the page shows of one answer while it is made."""

import math
import time

from emu_gen.pipeline import Done, Passage, Rows, Text
from emu_gen.server.page import markup
from emu_gen.server.submission import AnswerStarted, Update

_ENDINGS = {
    "max_images": "It reached the number of pictures.",
    "max_text_tokens": "It reached the limit of text.",
    "context": "The context has no room for more.",
}


class Scene:
    def __init__(self, prompt: str, open_ended: bool) -> None:
        self._parts = [markup.prompt(prompt)]  # HTML that no longer changes
        self._open_ended = open_ended
        self._began: float | None = None
        self._text: tuple[str, str] | None = None  # the kind and the words of an open passage
        self._at: Rows | None = None
        self._first = (0.0, 0)  # when this picture was first seen, and its rows then
        self._pace: float | None = None  # seconds a row
        self._last = 0.0
        self._ending = ""
        self.rows = ""  # HTML of the latest preview

    def take(self, update: Update | None) -> None:
        now = time.monotonic()
        match update:
            case AnswerStarted():
                self._began = now
            case Text(kind=kind, text=text):
                same = self._text is not None and self._text[0] == kind
                self._text = kind, (self._text[1] if self._text and same else "") + text
            case Passage(kind=kind, text=text):
                self._parts.append(markup.passage(kind, text))
                self._text = None
            case Rows(rows=rows):
                if self._at is None:
                    self._first = now, rows
                elif rows > self._first[1]:
                    self._pace = (now - self._first[0]) / (rows - self._first[1])
                self._at, self._last, self._text = update, now, None
            case Done(result=result) if self._open_ended:
                self._ending = _ENDINGS.get(result.ended, "")

    def add_picture(self, html: str) -> None:
        self._parts.append(html)
        self._at, self.rows = None, ""

    def stage(self) -> str:
        text = [markup.passage(*self._text)] if self._text else []
        canvas = [markup.canvas(self._at, self.rows)] if self._at else []
        return "".join(self._parts + text + canvas)

    def progress(self, ahead: int) -> tuple[str, float | None]:
        """A line, and the share of the picture that is done."""
        if self._began is None:
            return f"Waiting, behind {ahead} in the queue." if ahead else "Waiting.", None
        if (at := self._at) is None:
            return "Writing." if self._text else "Reading the prompt.", None
        line = f"{f'Picture {at.index + 1}, row' if self._open_ended else 'Row'} {at.rows} of "
        line += str(at.grid.rows)
        if self._pace is not None:
            left = self._pace * (at.grid.rows - at.rows) - (time.monotonic() - self._last)
            line += f", about {_duration(left)} left"
        return f"{line}.", at.rows / at.grid.rows

    def outcome(self, seed: int | None) -> str:
        seconds = time.monotonic() - (self._began or time.monotonic())
        return f"Done in {seconds:.1f} s, with seed {seed}. {self._ending}".strip()


def _duration(seconds: float) -> str:
    return f"{max(1, math.ceil(seconds))} s" if seconds < 90 else f"{round(seconds / 60)} min"
