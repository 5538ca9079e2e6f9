"""The loop that steps a pipeline, local or remote, through a queue of requests."""

import itertools
from collections.abc import Callable, Generator, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from emu_gen.pipeline.events import Event


class Steppable(Protocol):
    batch_size: int

    @property
    def active(self) -> int: ...
    def submit(self, request: Any, key: Hashable) -> Hashable: ...
    def step(self) -> list[Event]: ...


def run_passes(
    pipeline: Steppable,
    requests: Iterable[Any],
    around_pass: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Generator[list[Event], None, None]:
    """Keeps the batch full, and yields the events of each pass. A request's key is its index.

    Requests are taken one by one, so a reference is not in memory before it is needed.
    `around_pass` encloses a pass and the handling of its events. A caller that stops early
    cancels what is left, and can save its tokens first.
    """
    queue = enumerate(requests)
    while True:
        for key, request in itertools.islice(queue, pipeline.batch_size - pipeline.active):
            pipeline.submit(request, key)
        if not pipeline.active:
            return
        with around_pass():
            yield pipeline.step()
