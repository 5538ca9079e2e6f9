"""Which worker gets which item, and what becomes of the items of a worker that is lost."""

from collections import Counter, deque
from collections.abc import Callable, Iterator

from emu_gen.batch.folder import Folder
from emu_gen.batch.layouts import Item

ATTEMPTS = 3

Hand = dict[str, Item]  # what one worker holds, by name


class Dealer:
    def __init__(
        self, items: Iterator[Item], folder: Folder, settle: Callable[[str, str | None], None]
    ) -> None:
        """`settle` hears of each item that ends here, with the cause if it failed."""
        self._items, self._folder, self._settle = items, folder, settle
        self._queue: deque[Item] = deque()
        # One row can be what kills its worker. Its last attempt is alone, so no other is blamed.
        self._suspects: deque[Item] = deque()
        self._losses: Counter[str] = Counter()

    @property
    def has_more(self) -> bool:
        return self._refill() or bool(self._suspects)

    def _refill(self) -> bool:
        if not self._queue and (item := next(self._items, None)) is not None:
            self._queue.append(item)
        return bool(self._queue)

    def deal(self, hand: Hand, room: int) -> list[Item]:
        """Tops the hand up to `room` requests. Returns what it added."""
        dealt: list[Item] = []
        if any(self._losses[name] == ATTEMPTS - 1 for name in hand):
            return dealt
        held = sum(item.parts for item in hand.values())
        while held < room and self._refill():
            dealt.append(self._queue.popleft())
            held += dealt[-1].parts
        if not held and self._suspects:
            dealt.append(self._suspects.popleft())
        hand |= {item.name: item for item in dealt}
        return dealt

    def take_back(self, hand: Hand, cause: str) -> None:
        for name, item in hand.items():
            if self._folder.is_done(item):  # saved, but the worker died before it could say so
                self._settle(name, None)
                continue
            self._losses[name] += 1
            if self._losses[name] < ATTEMPTS - 1:
                self._queue.append(item)
            elif self._losses[name] < ATTEMPTS:
                self._suspects.append(item)
            else:
                failure = f"{ATTEMPTS} workers were lost while making it: {cause}"
                self._folder.fail(item, failure, [])
                self._settle(name, failure)
        hand.clear()
