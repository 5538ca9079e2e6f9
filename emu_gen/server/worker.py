"""The thread that owns the pipeline, and the bounded queue in front of it."""

import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

from emu_gen.errors import EmuError
from emu_gen.pipeline import Done, Event, Failed, Picture, Pipeline, Plan, Rows
from emu_gen.request import Request
from emu_gen.server import previews
from emu_gen.server.metrics import Metrics
from emu_gen.server.orders import Key, Order, Started
from emu_gen.server.previews import Partial, Ration
from emu_gen.server.refusals import Refusal, as_refusal

log = logging.getLogger("emu_gen")

_PROBE = Request("a", size=(1, 1), seed=0, max_text_tokens=0)
_WAKE = 0.2  # seconds. Python runs signal handlers on the main thread, which must not sleep long


@dataclass
class _Running:
    began: float
    at: Rows | None = None
    shown: int = 0  # rows in the last preview of this picture
    shown_at: float = 0.0
    partials: int = 0  # sent, of this picture


class Worker:
    """`run` is the only method that touches the pipeline's state. Any thread may call the rest."""

    def __init__(self, pipeline: Pipeline, max_queue: int) -> None:
        self.pipeline, self.capacity = pipeline, pipeline.batch_size + max_queue
        self.stopping = False
        self._aborted = False
        self._changed = threading.Condition()  # guards the next three
        self._places: dict[Order, int] = {}  # answers that are being read, waiting or running
        self._waiting: dict[Key, Plan] = {}
        self._left: list[Order] = []
        self._running: dict[Key, _Running] = {}
        self._ration = Ration()
        self._usual_seconds = 5.0  # for an answer, until some are measured
        self.metrics = Metrics(pipeline, self.load)

    def load(self) -> dict[str, int]:
        return {"running": self.pipeline.active, "waiting": len(self._waiting)}

    def ahead_of(self, order: Order) -> int:
        with self._changed:
            return next((n for n, key in enumerate(self._waiting) if key.order is order), 0)

    @contextmanager
    def order(self) -> Iterator[Order]:
        """Holds a place from before the body is read, so that the bodies in memory are bounded too.

        Leaving the block cancels whatever is unfinished.
        """
        order = Order(self._start)
        with self._changed:
            if self.stopping:
                raise self._refusal(503, "shutting_down", "the server is shutting down")
            self._reserve(order, 1)
        try:
            yield order
        finally:
            with self._changed:
                del self._places[order]
                for key in [key for key in self._waiting if key.order is order]:
                    del self._waiting[key]
                    self.metrics.answers.labels("cancelled").inc()
                self._left.append(order)
                self._changed.notify()

    def _reserve(self, order: Order, count: int) -> None:
        others = sum(self._places.values()) - self._places.get(order, 0)
        if others and others + count > self.capacity:  # alone, any order is let in
            raise self._refusal(429, "queue_full", "the queue is full. Try again shortly.")
        self._places[order] = count

    def _refusal(self, status: int, code: str, message: str) -> Refusal:
        seconds = min(math.ceil(self._usual_seconds / self.pipeline.batch_size), 60)
        return Refusal(status, code, message, headers={"Retry-After": str(max(seconds, 1))})

    def _start(self, order: Order, plans: Sequence[Plan]) -> None:
        with self._changed:
            if self._aborted:
                raise self._refusal(503, "shutting_down", "the server is shutting down")
            self._reserve(order, len(plans))
            self._waiting |= {Key(order, number): plan for number, plan in enumerate(plans)}
            self._changed.notify()

    def stop(self, now: bool = False) -> None:
        """Takes no more orders, and `run` returns when the last is answered. Safe in a signal."""
        self.stopping = True
        self._aborted |= now

    def run(self) -> None:
        """Raises if the engine dies. Either way, every caller gets an answer."""
        farewell = Refusal(503, "shutting_down", "the server was stopped before it could answer")
        try:
            while self._wait_for_work():
                self._turn()
        except Exception as error:
            farewell = Refusal(503, "engine_failed", "the engine failed, and the server is ending")
            if isinstance(error, EmuError):
                raise EmuError(f"the engine failed, so the server has ended: {error}") from error
            log.exception("The engine failed.")
            raise EmuError("the engine failed, so the server has ended. See above.") from error
        finally:
            self.stop(now=True)
            with self._changed:
                for order in self._places:
                    order.post(Failed(Key(order, 0), farewell, []))

    def _wait_for_work(self) -> bool:
        with self._changed:
            while not (self._aborted or self._running or self._waiting or self._left):
                if (failure := self.pipeline.failure) is not None:
                    raise failure
                if self.stopping and not self._places:
                    return False
                self._changed.wait(_WAKE)
        return not self._aborted

    def _turn(self) -> None:
        with self._changed:
            left, self._left = self._left, []
        for key in [key for key in self._running if key.order in left]:
            self._forget(key, "cancelled")
        self._admit()
        if not self._running:
            return
        began, decoding = time.perf_counter(), self.pipeline.seconds["decode"]
        try:
            events = self.pipeline.step()
        except EmuError:
            raise
        except Exception as error:
            self._recover(error)
            return
        self._ration.earn(time.perf_counter() - began)
        if codes := sum(e.settings.grid.codes for e in events if isinstance(e, Picture)):
            self._ration.measured(codes, self.pipeline.seconds["decode"] - decoding)
        for event in events:
            self._deliver(cast(Key, event.key), event)
        self._show_rows()

    def _admit(self) -> None:
        while len(self._running) < self.pipeline.batch_size:
            with self._changed:
                if (key := next(iter(self._waiting), None)) is None:
                    return
                plan = self._waiting.pop(key)
            self._running[key] = _Running(time.perf_counter())
            try:
                self.pipeline.submit(plan, key)
            except Exception as error:
                if not isinstance(error, EmuError):
                    log.exception("A request could not be started.")
                self._deliver(key, Failed(key, as_refusal(error), []))
            else:
                if key.order.watch.progress:
                    key.order.post(Started(key))

    def _recover(self, error: Exception) -> None:
        """No one request is to blame for a pass that raises. The model takes minutes to load, so
        the server goes on if the engine can still draw. After a CUDA error it cannot."""
        log.error("A pass failed, and with it the requests in it.", exc_info=error)
        for key in list(self._running):
            self._deliver(key, Failed(key, as_refusal(error), []))
        self.pipeline.generate(_PROBE)

    def _deliver(self, key: Key, event: Event) -> None:
        running = self._running[key]
        if isinstance(event, Rows):
            running.at = event
        elif isinstance(event, Picture):
            running.at, running.shown, running.partials = None, 0, 0
            self.metrics.pictures.inc()
        elif isinstance(event, Done):
            self._usual_seconds += (time.perf_counter() - running.began - self._usual_seconds) / 4
            self.metrics.tokens.inc(len(event.result.tokens))
            self._forget(key, "done")
        elif isinstance(event, Failed):
            log.warning("A request failed: %s", event.error)
            self._forget(key, "failed")
        if key.order.watch.progress or isinstance(event, Done | Failed):
            key.order.post(event)

    def _forget(self, key: Key, outcome: str) -> None:
        self.pipeline.cancel(key)
        del self._running[key]
        self.metrics.answers.labels(outcome).inc()
        with self._changed:
            if key.order in self._places:
                self._places[key.order] -= 1

    def _show_rows(self) -> None:
        watched = []
        for key, running in self._running.items():
            watch, at = key.order.watch, running.at
            if at is None or not running.shown < at.rows < at.grid.rows:
                continue
            if previews.is_due(at, running.partials, watch.partials):
                running.partials += 1
                self._preview(key, at)
            elif watch.previews and at.rows >= previews.FEWEST_ROWS:
                watched += [] if key.order.preview_unread else [(key, at)]
        if not any(key.order.watch.previews for key in self._running):
            self._ration.reset()
        elif watched:  # in turn, or cheap previews of new pictures would use up all the credit
            key, at = min(watched, key=lambda one: self._running[one[0]].shown_at)
            if self._ration.affords(at.rows * at.grid.columns):
                self._ration.spend(self._preview(key, at))

    def _preview(self, key: Key, at: Rows) -> float:
        """Returns the seconds that it took."""
        running, began = self._running[key], time.perf_counter()
        try:
            if (image := self.pipeline.preview(key)) is not None:
                key.order.preview_unread = True
                key.order.post(Partial(key, at, image))
        except Exception as error:  # the picture itself may still come out
            log.warning("A preview is left out: %s", error)
        running.shown, running.shown_at = at.rows, time.perf_counter()
        self.metrics.preview_seconds.inc(seconds := running.shown_at - began)
        return seconds
