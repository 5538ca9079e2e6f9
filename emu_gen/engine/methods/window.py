"""Speculative Jacobi decoding: guesses for an image's next codes, and how many to try in a pass."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import islice

from emu_gen.engine.cost import PassCost
from emu_gen.sizes import Grid

WINDOWS = (1, 2, 4, 8, 16, 32, 64)
FILLS = ("reference", "above", "left")


class Guesses:
    """An image's codes: the settled ones, then a guess for each place that a window has reached.

    A new place is filled in whichever way has been right most often in this image.
    """

    def __init__(
        self,
        grid: Grid,
        reference: Sequence[int],
        fills: Sequence[str] = FILLS,
        fixed: Sequence[int | None] = (),
    ) -> None:
        """`fixed` is `Rules.fixed_codes`."""
        self.grid = grid
        self.codes: list[int] = []
        self.settled = 0
        self._reference = reference  # codes on the same grid, or nothing
        self._fills = [fill for fill in fills if reference or fill != "reference"] or ["left"]
        self._hits: Counter[str] = Counter()
        self._fixed = {place: code for place, code in enumerate(fixed) if code is not None}
        self._settle_fixed()

    def is_fixed(self, place: int) -> bool:
        return place in self._fixed

    def _settle_fixed(self) -> None:
        while self.settled in self._fixed:
            self.guess(self.settled)
            self.settled += 1

    def guess(self, place: int) -> int:
        if place >= len(self.codes):
            fill = max(self._fills, key=self._hits.__getitem__)
            while place >= (new := len(self.codes)):
                self.codes.append(self._fixed.get(new, self._predict(fill, new)))
        return self.codes[place]

    def _predict(self, fill: str, place: int) -> int:
        if fill == "reference":
            return self._reference[place]
        if fill == "above" and place >= self.grid.columns:
            return self.codes[place - self.grid.columns]
        return self.codes[place - 1] if place else 0

    def settle(self, samples: Sequence[int]) -> Sequence[int]:
        """Returns the samples up to the first that differs from its guess. The rest are guesses."""
        free = (p for p in range(self.settled, self.grid.codes) if p not in self._fixed)
        places, count = list(islice(free, len(samples))), 1
        while count < len(samples) and samples[count - 1] == self.codes[places[count - 1]]:
            count += 1
        self.guess(places[-1])
        for place, code in zip(places, samples, strict=True):
            self.codes[place] = code
        self.settled = places[count - 1] + 1
        self._settle_fixed()
        for place in places[:count]:
            self._hits.update(
                f for f in self._fills if self._predict(f, place) == self.codes[place]
            )
        return samples[:count]


class AutoWindow:
    """Chooses each pass's window from the cost model and from how many guesses have held."""

    PRIOR = 0.4  # codes gained a pass for each doubling of the window
    ALLOWANCE = 0.02  # the share of the serial time that windows may lose in all

    def __init__(self, cost: PassCost, codes: int) -> None:
        self._cost = cost
        self._gain = self.PRIOR
        self._credit = self.ALLOWANCE * codes  # serial passes saved so far, plus the allowance

    def _price(self, window: int, jobs: int, context: int) -> float:
        """The cost of a pass with this window, as a multiple of a serial pass's."""
        return self._cost(window, jobs, context) / self._cost(1, jobs, context)

    def choose(self, jobs: int, context: int = 0) -> int:
        """`jobs` share the pass, and so its spare arithmetic. Each has `context` tokens cached."""
        prices = {window: self._price(window, jobs, context) for window in WINDOWS}
        affordable = [w for w in WINDOWS if prices[w] - 1 <= max(self._credit, 0)]
        return max(affordable, key=lambda w: (1 + self._gain * math.log2(w)) / prices[w])

    def record(self, settled: int, window: int, jobs: int, context: int = 0) -> None:
        self._credit += settled - self._price(window, jobs, context)
        if window == 1:  # another part of the picture may be easier to guess
            self._gain += 0.02 * (self.PRIOR - self._gain)
        else:
            # Narrow it slowly, because a narrower window discards the guesses beyond its end.
            self._gain += 0.1 * ((settled - 1) / math.log2(window) - self._gain)


def assumed_codes(window: int, share: float = 1.0) -> float:
    """The codes that a pass settles if this `share` of the guesses hold that `--window auto` first
    assumes. Nobody has measured the rate, so projections run from all of them to half."""
    return 1 + share * AutoWindow.PRIOR * math.log2(window)
