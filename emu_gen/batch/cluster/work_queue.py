"""Which worker gets which item, and what happens to the items of a worker that is lost."""

from collections import Counter, deque
from collections.abc import Callable, Iterator

from emu_gen.batch.folder import BatchFolder
from emu_gen.batch.layouts import BatchItem

ATTEMPTS = 3


class WorkQueue:
    def __init__(
        self,
        items: Iterator[BatchItem],
        folder: BatchFolder,
        on_finished: Callable[[str, str | None], None],
    ) -> None:
        """`on_finished` gets the name of each item that is not retried, and its error or None."""
        self._items, self._folder, self._on_finished = items, folder, on_finished
        self._waiting: deque[BatchItem] = deque()
        # An item may be what kills its worker. Its last attempt runs alone, so that no other
        # item fails with it.
        self._last_attempts: deque[BatchItem] = deque()
        self._losses: Counter[str] = Counter()

    @property
    def has_more(self) -> bool:
        return self._refill() or bool(self._last_attempts)

    def _refill(self) -> bool:
        if not self._waiting and (item := next(self._items, None)) is not None:
            self._waiting.append(item)
        return bool(self._waiting)

    def assign(self, assigned: dict[str, BatchItem], capacity: int) -> list[BatchItem]:
        """Adds to a worker's items until they hold `capacity` requests. Returns the new ones."""
        added: list[BatchItem] = []
        if any(self._losses[name] == ATTEMPTS - 1 for name in assigned):
            return added
        requests = sum(item.parts for item in assigned.values())
        while requests < capacity and self._refill():
            added.append(self._waiting.popleft())
            requests += added[-1].parts
        if not requests and self._last_attempts:
            added.append(self._last_attempts.popleft())
        assigned |= {item.name: item for item in added}
        return added

    def requeue(self, assigned: dict[str, BatchItem], cause: str) -> None:
        """Takes back the items of a lost worker."""
        for name, item in assigned.items():
            if self._folder.is_done(item):  # saved, but the worker died before it could say so
                self._on_finished(name, None)
                continue
            self._losses[name] += 1
            if self._losses[name] < ATTEMPTS - 1:
                self._waiting.append(item)
            elif self._losses[name] < ATTEMPTS:
                self._last_attempts.append(item)
            else:
                failure = f"{ATTEMPTS} workers were lost while making it: {cause}"
                self._folder.fail(item, failure, [])
                self._on_finished(name, failure)
        assigned.clear()
