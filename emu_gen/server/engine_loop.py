"""The loop that steps the pipeline, and the limit on how many answers it holds.

The engine's scheduler decides whose turn it is. Each HTTP request is one of its groups.
"""

import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

from emu_gen.errors import EmuError
from emu_gen.pipeline import Done, Event, Failed, Picture, Pipeline, Plan, Progress
from emu_gen.pipeline.previews import PreviewBudget, is_worth_showing
from emu_gen.server.errors import ApiError, as_api_error
from emu_gen.server.metrics import ServerMetrics
from emu_gen.server.submission import (
    AnswerKey,
    AnswerQueued,
    AnswerStarted,
    NewTokens,
    PartialImage,
    Submission,
)

log = logging.getLogger("emu_gen")

_WAKE = 0.2  # seconds between checks for a stop signal while idle


@dataclass
class AnswerState:
    queued: bool = False  # whether the caller has been told that it waits
    began: float | None = None  # when it first ran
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
        self._reserved: dict[Submission, int] = {}  # answers being planned, waiting or running
        self._arrived: dict[Submission, Sequence[Plan]] = {}  # not yet given to the pipeline
        self._closed: list[Submission] = []
        self._answers: dict[AnswerKey, AnswerState] = {}  # those in the pipeline
        self._running = 0
        self._budget = PreviewBudget()
        self._usual_seconds = 5.0  # for an answer, until some are measured
        self.metrics = ServerMetrics(pipeline, self.load)

    @property
    def stopping(self) -> bool:
        return self.stopped_at is not None

    def load(self) -> dict[str, int]:
        with self._changed:
            held = sum(map(len, self._arrived.values())) + len(self._answers)
        return {"running": min(self._running, held), "waiting": max(held - self._running, 0)}

    @contextmanager
    def submission(self) -> Iterator[Submission]:
        """It takes no room in the queue until its body has arrived and it calls `reserve`.

        Leaving the block cancels whatever is unfinished.
        """
        submission = Submission(self._reserve, self._start)
        with self._changed:
            if self.stopping:
                raise self.shutting_down()
            self._check_room(submission, 1)  # so that nobody uploads in vain
            self._reserved[submission] = 0
        try:
            yield submission
        finally:
            with self._changed:
                del self._reserved[submission]
                self._closed.append(submission)
                self._changed.notify()

    def _reserve(self, submission: Submission, count: int) -> None:
        with self._changed:
            self._check_room(submission, count)
            self._reserved[submission] = count

    def _check_room(self, submission: Submission, count: int) -> None:
        others = sum(self._reserved.values()) - self._reserved.get(submission, 0)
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
            self._arrived[submission] = plans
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
                raise EmuError(
                    "the engine failed, so the server has ended: ", error.message
                ) from error
            log.exception("The engine failed.")
            raise EmuError("the engine failed, so the server has ended. See above.") from error
        finally:
            self.stop(now=True)
            with self._changed:
                for submission in self._reserved:
                    submission.post(Failed(AnswerKey(submission, 0), error_for_callers, []))

    def _wait_for_work(self) -> bool:
        with self._changed:
            while not (self._aborted or self._answers or self._arrived or self._closed):
                if (failure := self.pipeline.failure) is not None:
                    raise failure
                if self.stopping and not self._reserved:
                    return False
                self._changed.wait(_WAKE)
        return not self._aborted

    def _step(self) -> None:
        self._cancel_closed()
        self._submit_arrived()
        if not self._answers:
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
        self._show_rows()

    def _cancel_closed(self) -> None:
        with self._changed:
            closed, self._closed = self._closed, []
            unsubmitted = sum(len(self._arrived.pop(one, ())) for one in closed)
        if closed:
            self.metrics.answers.labels("cancelled").inc(unsubmitted)
            for key in [key for key in self._answers if key.submission in closed]:
                self._forget(key, "cancelled")

    def _submit_arrived(self) -> None:
        """Submitting encodes references, so a pass waits for those of one request at most."""
        while self._arrived:
            with self._changed:
                submission = next(iter(self._arrived))
                plans = self._arrived.pop(submission)
                keys = [AnswerKey(submission, number) for number in range(len(plans))]
                self._answers |= {key: AnswerState() for key in keys}
            for key, plan in zip(keys, plans, strict=True):
                try:
                    self.pipeline.submit(plan, key, group=submission, log_notes=False)
                except Exception as error:
                    if not isinstance(error, EmuError):
                        log.exception("A request could not be started.")
                    self._deliver(key, Failed(key, as_api_error(error), []))
            if plans[0].references:
                return

    def _note_running(self) -> None:
        """Tells the callers of the answers that began in the last pass, or had to wait."""
        waiting = set(self.pipeline.waiting)
        self._running = len(self._answers) - len(waiting)
        for key, answer in self._answers.items():
            if answer.began is None and key not in waiting:
                answer.began = time.perf_counter()
                key.submission.post(AnswerStarted(key))
            elif answer.began is None and not answer.queued:
                answer.queued = True
                key.submission.post(AnswerQueued(key))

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

    def _recover(self, error: Exception) -> None:
        """Fails all the requests of a pass that raised, since any of them may be the cause.

        The model takes minutes to load, so the server goes on if it can still draw a test picture.
        After a CUDA error it cannot, and this raises.
        """
        log.error("A pass failed, and with it the requests in it.", exc_info=error)
        waiting = self.pipeline.waiting
        for key in [key for key in self._answers if key not in waiting]:
            self._deliver(key, Failed(key, as_api_error(error), []))
        self.pipeline.probe()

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
            self._forget(key, "failed")
        key.submission.post(event)

    def _forget(self, key: AnswerKey, outcome: str) -> None:
        self.pipeline.cancel(key)
        del self._answers[key]
        self.metrics.answers.labels(outcome).inc()
        with self._changed:
            if key.submission in self._reserved:
                self._reserved[key.submission] -= 1

    def _show_rows(self) -> None:
        watched = []
        for key, answer in self._answers.items():
            watch, at = key.submission.subscription, answer.at
            if at is None or not answer.shown < at.done < at.total:
                continue
            if watch.partial_is_due(at, answer.partials):
                answer.partials += 1
                self._preview(key, at)
            elif watch.previews and is_worth_showing(at):
                watched += [] if key.submission.preview_unread else [(key, at)]
        if not any(key.submission.subscription.previews for key in self._answers):
            self._budget.reset()
        elif watched:
            # Take turns. Otherwise the cheap previews of new pictures would use the whole budget.
            key, at = min(watched, key=lambda one: self._answers[one[0]].shown_at)
            if self._budget.affords(at):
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
