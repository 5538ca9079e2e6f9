"""What a running request reports. `key` says which request; `Done` or `Failed` comes last."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from PIL.Image import Image

from emu_gen.errors import EmuError
from emu_gen.media.settings import Settings
from emu_gen.request import Request
from emu_gen.sizes import Grid
from emu_gen.stream.parser import Segment, TextKind, TextSegment


@dataclass(frozen=True)
class Result:
    request: Request  # with the seed and the defaults, so that it gives this result again
    images: list[Image]  # each carries its settings in `info`
    settings: list[Settings] = field(repr=False)  # one a picture
    segments: list[Segment] = field(repr=False)
    tokens: list[int] = field(repr=False)
    passes: int
    seconds: dict[str, float]  # prefill, sample and decode. Shared passes count in full
    ended: str  # "complete", "max_images", "max_text_tokens" or "context"
    notes: list[str]
    # The ids that `tokens` follow in the conditional branch, with the references.
    prompt_tokens: list[int] = field(default_factory=list, repr=False)
    logprobs: list[float] | None = field(default=None, repr=False)  # one a token, if asked for

    @property
    def text(self) -> list[str]:
        """The text segments, without the reasoning."""
        return [
            s.text or "" for s in self.segments if isinstance(s, TextSegment) and s.kind == "text"
        ]


@dataclass(frozen=True)
class Text:
    """The next whole characters of a text or a reasoning block."""

    key: Hashable
    kind: TextKind
    text: str


@dataclass(frozen=True)
class Passage:
    """A text or a reasoning block is complete."""

    key: Hashable
    kind: TextKind
    text: str


@dataclass(frozen=True)
class Progress:
    """How far image `index` is. `Pipeline.preview` shows it."""

    key: Hashable
    index: int
    grid: Grid
    rows: int  # that are finished
    diagonals: int | None = None  # that are finished, where the model decodes along them

    @property
    def done(self) -> int:
        """Steps of `total`: rows, or diagonals. They take about equally long."""
        return self.rows if self.diagonals is None else self.diagonals

    @property
    def total(self) -> int:
        return self.grid.rows if self.diagonals is None else sum(self.grid) - 1

    @property
    def unit(self) -> str:
        return "rows" if self.diagonals is None else "diagonals"


@dataclass(frozen=True)
class Rows(Progress):
    """The image has begun, or has more rows."""


@dataclass(frozen=True)
class Diagonals(Progress):
    """The image has more diagonals, and no more rows."""


@dataclass(frozen=True)
class Picture:
    key: Hashable
    index: int
    image: Image
    settings: Settings = field(repr=False)


@dataclass(frozen=True)
class Done:
    key: Hashable
    result: Result


@dataclass(frozen=True)
class Failed:
    key: Hashable
    error: EmuError
    tokens: list[int] = field(repr=False)


Event: TypeAlias = Text | Passage | Rows | Diagonals | Picture | Done | Failed


def collect_results(events: Iterable[Event]) -> list[Result]:
    """Those of a stream's finished requests, in the requests' order. Raises the first failure."""
    results: dict[Any, Result] = {}
    for event in events:
        if isinstance(event, Failed):
            raise event.error
        if isinstance(event, Done):
            results[event.key] = event.result
    return [results[key] for key in sorted(results)]
