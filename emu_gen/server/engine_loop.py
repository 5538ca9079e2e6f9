"""The loop that steps the pipeline, and the bounded queue in front of it."""

import logging
import math
import threading
import time
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

from emu_gen.errors import EmuError
from emu_gen.pipeline import Done, Event, Failed, Picture, Pipeline, Plan, Progress
from emu_gen.request import Request
from emu_gen.server import fairness, previews
from emu_gen.server.errors import ApiError, as_api_error
from emu_gen.server.metrics import ServerMetrics
from emu_gen.server.previews import PartialImage, PreviewBudget
from emu_gen.server.submission import AnswerKey, AnswerStarted, NewTokens, Submission

log = logging.getLogger("emu_gen")

_PROBE = Request("a", size=(1, 1), seed=0, max_text_tokens=0)
_WAKE = 0.2  # seconds between checks for a stop signal while idle


@dataclass
class AnswerState:
    plan: Plan | None  # None once the pipeline has it
    inside: bool = False  # running, or in the engine's queue
    began: float | None = None  # when it first ran
    text_passes: int = 0  # since it last joined the engine, or drew a picture
    tokens_sent: int = 0
    at: Progress | None = None
    shown: int = 0  # rows in the last preview of this picture
    shown_at: float = 0.0
    partials: int = 0  # sent, of this picture


class EngineLoop:
    """`run` is the only method that touches the pipeline's state. Any thread may call the rest."""

    def __init__(self, pipeline: Pipeline, max_queue: int) -> None:
        self.pipeline, self.capacity = pipeline, pipeline.batch_size + max_queue
        self.stopped_at: float | None = None  # by time.monotonic
        self._aborted = False
        self._changed = threading.Condition()  # guards the next three
        self._places: dict[Submission, int] = {}  # answers being planned, waiting or running
        self._arrived: dict[AnswerKey, AnswerState] = {}
        self._closed: list[Submission] = []
        self._answers: dict[AnswerKey, AnswerState] = {}  # the unfinished ones, in order of arrival
        self._blocked: list[AnswerKey] = []  # those that the last pass had no room for
        self._running = 0
        self._budget = PreviewBudget()
        self._usual_seconds = 5.0  # for an answer, until some are measured
        self.metrics = ServerMetrics(pipeline, self.load)

    @property
    def stopping(self) -> bool:
        return self.stopped_at is not None

    def load(self) -> dict[str, int]:
        with self._changed:
            held = len(self._arrived) + len(self._answers)
        return {"running": min(self._running, held), "waiting": max(held - self._running, 0)}

    @contextmanager
    def submission(self) -> Iterator[Submission]:
        """It holds no place in the queue until its body has arrived and it reserves some.

        Leaving the block cancels whatever is unfinished.
        """
        submission = Submission(self._reserve, self._start)
        with self._changed:
            if self.stopping:
                raise self.shutting_down()
            self._check_room(submission, 1)  # so that nobody uploads in vain
            self._places[submission] = 0
        try:
            yield submission
        finally:
            with self._changed:
                del self._places[submission]
                self._closed.append(submission)
                self._changed.notify()

    def _reserve(self, submission: Submission, count: int) -> None:
        with self._changed:
            self._check_room(submission, count)
            self._places[submission] = count

    def _check_room(self, submission: Submission, count: int) -> None:
        others = sum(self._places.values()) - self._places.get(submission, 0)
        if others and others + count > self.capacity:  # An idle server takes any n.
            raise self.retry_later(429, "queue_full", "the queue is full. Try again shortly.")

    def shutting_down(self) -> ApiError:
        return self.retry_later(503, "shutting_down", "the server is shutting down")

    def retry_later(self, status: int, code: str, message: str) -> ApiError:
        seconds = min(math.ceil(self._usual_seconds / self.pipeline.batch_size), 60)
        return ApiError(status, code, message, headers={"Retry-After": str(max(seconds, 1))})

    def _start(self, submission: Submission, plans: Sequence[Plan]) -> None:
        with self._changed:
            if self._aborted:
                raise self.shutting_down()
            self._reserve(submission, len(plans))
            for number, plan in enumerate(plans):
                self._arrived[AnswerKey(submission, number)] = AnswerState(plan)
            self._changed.notify()

    def stop(self, now: bool = False) -> None:
        """Refuses new requests. `run` returns after the last answer. Safe in a signal handler."""
        self.stopped_at = self.stopped_at or time.monotonic()
        self._aborted |= now

    def run(self) -> None:
        """Raises if the engine dies. Either way, every caller gets an answer."""
        error_for_callers = ApiError(
            503, "shutting_down", "the server was stopped before it could answer"
        )
        try:
            while self._wait_for_work():
                self._step()
        except Exception as error:
            error_for_callers = ApiError(
                503, "engine_failed", "the engine failed, and the server is ending"
            )
            if isinstance(error, EmuError):
                raise EmuError(f"the engine failed, so the server has ended: {error}") from error
            log.exception("The engine failed.")
            raise EmuError("the engine failed, so the server has ended. See above.") from error
        finally:
            self.stop(now=True)
            with self._changed:
                for submission in self._places:
                    submission.post(Failed(AnswerKey(submission, 0), error_for_callers, []))

    def _wait_for_work(self) -> bool:
        with self._changed:
            while not (self._aborted or self._answers or self._arrived or self._closed):
                if (failure := self.pipeline.failure) is not None:
                    raise failure
                if self.stopping and not self._places:
                    return False
                self._changed.wait(_WAKE)
        return not self._aborted

    def _step(self) -> None:
        with self._changed:
            left, self._closed = self._closed, []
            self._answers |= self._arrived
            self._arrived.clear()
        for key in [key for key in self._answers if key.submission in left]:
            self._forget(key, "cancelled")
        self._admit()
        if not self._inside():
            return
        began, decoding = time.perf_counter(), self.pipeline.seconds["decode"]
        try:
            events = self.pipeline.step()
        except EmuError:
            raise
        except Exception as error:
            self._recover(error)
            return
        self._budget.earn(time.perf_counter() - began)
        drawn = [event.settings for event in events if isinstance(event, Picture)]
        # The time of an edit that keeps its size includes resizing, which previews skip.
        if drawn and not any(settings.request.get("keep_size") for settings in drawn):
            codes = sum(settings.grid.codes for settings in drawn)
            self._budget.measured(codes, self.pipeline.seconds["decode"] - decoding)
        self._note_running()
        self._send_tokens(events)
        for event in events:
            self._deliver(cast(AnswerKey, event.key), event)
        self._take_turns({event.key for event in events if isinstance(event, Picture)})
        self._show_rows()

    def _inside(self) -> list[AnswerKey]:
        return [key for key, answer in self._answers.items() if answer.inside]

    def _admit(self) -> None:
        while key := fairness.next_to_start(
            [key for key, answer in self._answers.items() if not answer.inside],
            self._inside(),
            len(self.pipeline.waiting),
            bool(self._blocked),
            self.pipeline.batch_size,
        ):
            answer = self._answers[key]
            plan, answer.plan, answer.inside, answer.text_passes = answer.plan, None, True, 0
            try:
                if plan is None:
                    self.pipeline.resume(key)
                else:
                    self.pipeline.submit(plan, key)
            except Exception as error:
                if not isinstance(error, EmuError):
                    log.exception("A request could not be started.")
                self._deliver(key, Failed(key, as_api_error(error), []))

    def _note_running(self) -> None:
        """Records which answers the last pass ran, and tells their callers of those that began."""
        self._blocked = cast(list[AnswerKey], self.pipeline.waiting)
        running = [key for key in self._inside() if key not in self._blocked]
        self._running = len(running)
        for key in running:
            answer = self._answers[key]
            answer.text_passes = answer.text_passes + 1 if answer.at is None else 0
            if answer.began is None:
                answer.began = time.perf_counter()
                if key.submission.subscription.progress:
                    key.submission.post(AnswerStarted(key))

    def _send_tokens(self, events: Sequence[Event]) -> None:
        for key, last in {cast(AnswerKey, event.key): event for event in events}.items():
            if not key.submission.subscription.tokens:
                continue
            if isinstance(last, Done):
                tokens = last.result.tokens
            else:
                tokens = last.tokens if isinstance(last, Failed) else self.pipeline.tokens(key)
            answer = self._answers[key]
            key.submission.post(NewTokens(key, tokens[answer.tokens_sent :]))
            answer.tokens_sent = len(tokens)

    def _take_turns(self, drew: Collection[Hashable]) -> None:
        """`drew` are the answers that have just finished a picture."""
        for key in self._inside():
            had_turn = key in drew or self._answers[key].text_passes >= fairness.TEXT_TURN
            others_wait = any(other.submission is not key.submission for other in self._blocked)
            if had_turn and others_wait and key not in self._blocked:
                self._pause(key)
                return
        if extra := fairness.next_to_pause(self._inside(), self._blocked):
            self._pause(extra)

    def _pause(self, key: AnswerKey) -> None:
        self.pipeline.pause(key)
        with self._changed:
            self._answers[key] = answer = self._answers.pop(key)  # to the end of the queue
        answer.inside = False
        self._blocked = [other for other in self._blocked if other != key]

    def _recover(self, error: Exception) -> None:
        """Fails all the requests of a pass that raised, since any of them may be the cause.

        The model takes minutes to load, so the server goes on if it can still draw a test picture.
        After a CUDA error it cannot, and this raises.
        """
        log.error("A pass failed, and with it the requests in it.", exc_info=error)
        waiting = self.pipeline.waiting
        for key in self._inside():
            if key in waiting:
                self._pause(key)
            else:
                self._deliver(key, Failed(key, as_api_error(error), []))
        self.pipeline.submit(_PROBE)
        while not (ends := [e for e in self.pipeline.step() if isinstance(e, Done | Failed)]):
            pass
        if isinstance(ends[0], Failed):
            raise ends[0].error

    def _deliver(self, key: AnswerKey, event: Event) -> None:
        answer = self._answers[key]
        if isinstance(event, Progress):
            answer.at = event
        elif isinstance(event, Picture):
            answer.at, answer.shown, answer.partials = None, 0, 0
            self.metrics.pictures.inc()
        elif isinstance(event, Done):
            assert answer.began is not None
            self._usual_seconds += (time.perf_counter() - answer.began - self._usual_seconds) / 4
            self.metrics.tokens.inc(len(event.result.tokens))
            self._forget(key, "done")
        elif isinstance(event, Failed):
            log.warning("A request failed: %s", event.error)
            self._forget(key, "failed")
        if key.submission.subscription.progress or isinstance(event, Done | Failed):
            key.submission.post(event)

    def _forget(self, key: AnswerKey, outcome: str) -> None:
        self.pipeline.cancel(key)
        del self._answers[key]
        self._blocked = [other for other in self._blocked if other != key]
        self.metrics.answers.labels(outcome).inc()
        with self._changed:
            if key.submission in self._places:
                self._places[key.submission] -= 1

    def _show_rows(self) -> None:
        watched = []
        for key, answer in self._answers.items():
            watch, at = key.submission.subscription, answer.at
            if at is None or not answer.shown < at.done < at.total:
                continue
            if previews.is_due(at, answer.partials, watch.partials):
                answer.partials += 1
                self._preview(key, at)
            elif watch.previews and previews.is_far_enough(at):
                watched += [] if key.submission.preview_unread else [(key, at)]
        if not any(key.submission.subscription.previews for key in self._answers):
            self._budget.reset()
        elif watched:
            # Take turns. Otherwise the cheap previews of new pictures would use the whole budget.
            key, at = min(watched, key=lambda one: self._answers[one[0]].shown_at)
            if self._budget.affords(at.grid.codes if at.diagonals else at.rows * at.grid.columns):
                self._budget.spend(self._preview(key, at))

    def _preview(self, key: AnswerKey, at: Progress) -> float:
        """Returns the seconds that it took."""
        answer, began = self._answers[key], time.perf_counter()
        try:
            if (image := self.pipeline.preview(key)) is not None:
                key.submission.preview_unread = True
                key.submission.post(PartialImage(key, at, image))
        except Exception as error:  # The picture itself may still succeed.
            log.warning("A preview is left out: %s", error)
        answer.shown, answer.shown_at = at.done, time.perf_counter()
        self.metrics.preview_seconds.inc(seconds := answer.shown_at - began)
        return seconds
