"""Runs the requests of one command, and saves and shows each thing as soon as it is made."""

import contextlib
import logging
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TextIO, cast

from tqdm import tqdm

from emu_gen.cli import stdio
from emu_gen.cli.destination import Destination
from emu_gen.errors import EmuError
from emu_gen.io.progress import ProgressBar
from emu_gen.io.signals import deferring_interrupts
from emu_gen.io.terminal import printable
from emu_gen.media.story_page import ENDINGS
from emu_gen.pipeline import Done, Event, Failed, Passage, Picture, Progress, Result, Text
from emu_gen.pipeline.stepping import run_passes
from emu_gen.request import Request
from emu_gen.stream.parser import TextSegment
from emu_gen.tasks import INTERLEAVED, SINGLE_IMAGE

if TYPE_CHECKING:
    from emu_gen.client import RemotePipeline
    from emu_gen.pipeline import Pipeline, Plan

log = logging.getLogger("emu_gen")

_BAR = "{desc} {percentage:3.0f}%|{bar}| {n}/{total}{unit}, {rate_noinv_fmt}, {remaining} left"


class _RowBar:
    """A bar for the rows of the pictures being drawn, with the rate and the time left."""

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
                bar_format=_BAR,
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


class Session:
    def __init__(
        self,
        pipeline: "Pipeline | RemotePipeline",
        requests: Sequence[Request],
        destinations: Sequence[Destination],
        out: TextIO,
        server: str | None = None,
        plan: "Plan | None" = None,
    ) -> None:
        """`out` takes the answer's text and the paths. `server` is a remote pipeline's URL."""
        self._server, self._plan = server, plan
        self._pipeline, self._requests, self._out = pipeline, requests, out
        self._destinations = destinations
        self._task = requests[0].task
        self._single = self._task in SINGLE_IMAGE
        self._streams = not self._single and len(requests) == 1  # several texts would mix
        self._bar = _RowBar(len(requests) if self._single else 0)
        self._open: set[int] = set()
        self._final_tokens: dict[int, list[int]] = {}  # of open answers that have left the pipeline
        self._images: dict[tuple[int, int], dict[str, Any]] = {}
        self._texts: dict[int, list[TextSegment]] = {}
        self._ended: dict[int, str] = {}
        self._logprobs: dict[int, list[float]] = {}
        self._notes: dict[str, None] = {}
        self._tokens = 0
        self._line_open = False
        self._errors: list[EmuError] = []

    def run(self) -> None:
        """An answer that cannot be sampled does not stop the others, and is raised at the end.

        A file that cannot be written stops them all, since theirs would fail too.
        """
        pipeline, ending = self._pipeline, "failed"
        # A signal waits for a local pass, whose finished pictures it would drop. It does not wait
        # for a server, which may be silent for long.
        around_pass = contextlib.nullcontext if self._server else deferring_interrupts
        try:
            with contextlib.closing(run_passes(pipeline, self._queue(), around_pass)) as passes:
                for events in passes:
                    with deferring_interrupts():
                        self._handle_all(events)
                    if stdio.output_is_lost() and not self._destinations[0].is_saved:
                        return  # nobody can read the rest of the answer
        except KeyboardInterrupt:
            ending = "interrupted"
            raise
        finally:
            with deferring_interrupts():
                self._bar.close()
                self._end_line()
                for index in sorted(self._open):
                    self._abandon(index, ending)
        if self._errors:
            raise self._errors[0]
        seconds = pipeline.seconds
        working, loading = sum(seconds.values()) - seconds["load"], seconds["load"]
        where = f"on {self._server}" if self._server else f"and {loading:.1f} s to load"
        log.info(
            "%d tokens in %d passes, %.1f s (%s).", self._tokens, pipeline.passes, working, where
        )

    def _queue(self) -> Iterator["Request | Plan"]:
        for index, request in enumerate(self._requests):
            self._open.add(index)
            yield self._plan.with_seed(request.seed) if self._plan else request

    def _handle_all(self, events: Sequence[Event]) -> None:
        """Saves the tokens first, because they took far longer to make than anything else."""
        for event in events:
            if isinstance(event, Done | Failed):
                tokens = event.result.tokens if isinstance(event, Done) else event.tokens
                self._final_tokens[cast(int, event.key)] = tokens
        for index in {cast(int, one.key) for one in events if isinstance(one, Picture | Done)}:
            try:
                self._destinations[index].save_tokens(self._tokens_of(index))
            except EmuError as error:  # the picture may still be saved
                self._errors.append(error)
        for event in events:
            self._handle(cast(int, event.key), event)

    def _tokens_of(self, index: int) -> list[int]:
        return self._final_tokens.get(index) or self._pipeline.tokens(index)

    def _abandon(self, index: int, ending: str) -> None:
        """Keeps what an unfinished answer has made. A failed one saves its tokens unasked."""
        destination, tokens = self._destinations[index], self._tokens_of(index)
        self._pipeline.cancel(index)
        self._open.discard(index)
        if not tokens:
            return
        if path := destination.rescue_tokens(
            tokens, unasked=ending == "failed" and destination.is_saved
        ):
            log.warning("The tokens are saved. To render them: emu-gen decode --partial %s", path)
        with contextlib.suppress(EmuError):  # the cause of the stop is the error to report
            destination.finish(ending)

    def _handle(self, index: int, event: Event) -> None:
        destination = self._destinations[index]
        if isinstance(event, Progress):
            self._end_line()
            self._bar.update((index, event.index), event.done, event.total, event.unit)
        elif isinstance(event, Text) and self._streams:
            # Reasoning is kept out of the answer's text.
            stream = self._out if event.kind == "text" else sys.stderr
            print(printable(event.text), end="", file=stream, flush=True)
            self._line_open = event.kind == "text"
        elif isinstance(event, Passage):
            destination.add_text(event.kind, event.text)
            if self._single:
                log.info("The model wrote: %s", event.text)
            elif self._streams and event.kind != "text":
                print(file=sys.stderr)
            self._end_line()
        elif isinstance(event, Picture):
            self._save(index, event)
        elif isinstance(event, Done):
            self._finish(index, event.result)
        elif isinstance(event, Failed):
            self._abandon(index, "failed")
            self._errors.append(event.error)

    def _end_line(self) -> None:
        if self._line_open:
            print(file=self._out, flush=True)
        self._line_open = False

    def _show(self, line: str) -> None:
        tqdm.write(printable(line), file=self._out)
        self._out.flush()

    def _save(self, index: int, picture: Picture) -> None:
        path = self._destinations[index].add_picture(picture.image, picture.settings)
        seed = self._requests[index].seed
        self._images[index, picture.index] = {
            "path": str(path),
            "grid": list(picture.settings.grid),
            "seed": seed,
        }
        if not self._single:
            self._bar.close()
        if self._out is not sys.stderr:
            self._show(str(path))

    def _finish(self, index: int, result: Result) -> None:
        destination = self._destinations[index]
        destination.finish(result.ended)
        self._open.discard(index)
        del self._final_tokens[index]
        self._texts[index] = [one for one in result.segments if isinstance(one, TextSegment)]
        self._ended[index] = result.ended
        self._notes |= dict.fromkeys(result.notes)
        self._tokens += len(result.tokens)
        if result.logprobs is not None:
            self._logprobs[index], total = result.logprobs, sum(result.logprobs)
            log.info("Seed %d has a log-probability of %.2f.", result.request.seed, total)
            for picture in range(len(result.images)):
                self._images[index, picture]["logprob"] = total
        if result.ended != "complete":
            log.info("The answer ended because %s.", ENDINGS[result.ended])
        if self._task in INTERLEAVED:
            log.info("The whole answer is in %s.", destination.path)

    def report(self) -> dict[str, Any]:
        texts = [one for index in sorted(self._texts) for one in self._texts[index]]
        report = {
            "images": [self._images[key] for key in sorted(self._images)],
            "text": [one.text for one in texts if one.kind == "text"],
            "reasoning": [one.text for one in texts if one.kind != "text"],
            "tokens": self._tokens,
            "passes": self._pipeline.passes,
            "seconds": {name: round(value, 4) for name, value in self._pipeline.seconds.items()},
            "seed": self._requests[0].seed,
            "ended": self._ended[0],
            "notes": list(self._notes),
        }
        if self._logprobs:
            report["logprobs"] = [x for _, own in sorted(self._logprobs.items()) for x in own]
        if self._task in INTERLEAVED:
            report["answers"] = [
                {"path": str(destination.path), "ended": self._ended[index]}
                for index, destination in enumerate(self._destinations)
            ]
        return report
