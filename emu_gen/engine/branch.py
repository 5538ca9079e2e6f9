"""One guidance branch of a job: the tokens that it knows, and how many of them are cached."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from emu_gen.engine.work import Feed

# A sampling pass also feeds tokens that were forced. A longer run of them is fed as prefill first.
LONGEST_FORCED_RUN = 64
_LONGEST_ENDING = 8  # covers what a template puts after the user's words


def common_ending(prompts: Sequence[Sequence[int]]) -> int:
    """How many of the prompts' last tokens are fed in pairs. The very last always is."""
    lengths = range(2, min(_LONGEST_ENDING, *map(len, prompts)) + 1)
    return max((n for n in lengths if prompts[0][-n:] == prompts[-1][-n:]), default=1)


class Branch:
    """Lowering `cached` rolls back wrong guesses, and setting it to 0 evicts the branch.

    The tokens are in the order in which they are fed: a causal prefix, and then any waves or blocks
    of a picture that is not decoded in raster order. A token of a wave sees the earlier tokens that
    have an earlier position. A token of a block sees all of that block, so a block is fed whole.
    """

    def __init__(self, prompt: Sequence[int], ending: int) -> None:
        self.tokens = list(prompt)
        # The prompt's ending is fed with the answer, which needs its last token's hidden state.
        # Jobs with the same prompt can share the keys and values of all the tokens before it.
        self.shared = len(prompt) - ending
        self.cached = 0
        self.slots = range(0)  # reserved in the KV cache
        self._edges: list[int] = []  # where the first block starts, and where each one ends
        self._positions: list[int] = []  # of every token, once there are waves or blocks
        self._newest = 0  # where the last of those starts. The next sampling pass reads it

    def add_wave(self, tokens: Sequence[int], positions: Sequence[int]) -> None:
        self._newest = len(self.tokens)
        self._positions = self._positions or list(range(self._newest))
        self.tokens += tokens
        self._positions += positions

    def add_block(self, tokens: Sequence[int], positions: Sequence[int]) -> None:
        self._edges = self._edges or [len(self.tokens)]
        self.add_wave(tokens, positions)
        self._edges.append(len(self.tokens))

    def replace_waves(self, first: int, tokens: Sequence[int]) -> None:
        """The waves start at index `first`. `tokens` will be fed there in the ordinary way."""
        self.tokens[first:], self._positions = tokens, []
        self.cached = min(self.cached, first)

    @property
    def prefill_end(self) -> int:
        """How many tokens have to be cached before the next sampling pass."""
        last = self._newest if self._positions else len(self.tokens) - 1
        return last if last - max(self.cached, self.shared) > LONGEST_FORCED_RUN else self.shared

    def prefill(self, limit: int) -> Feed:
        """Goes past `limit` only to finish a block."""
        end = max(self.cached, min(self.prefill_end, self.cached + limit))
        if self._edges and end > self._edges[0]:
            end = self._edges[bisect_left(self._edges, end)]
        return self.feed_until(end)

    def feed(self, guesses: Sequence[int] = ()) -> Feed:
        feed = self.feed_until(len(self.tokens))
        return feed._replace(tokens=[*feed.tokens, *guesses])

    def feed_until(self, end: int) -> Feed:
        edges = [edge for edge in self._edges if self.cached <= edge <= end]
        return Feed(
            self.tokens[self.cached : end],
            self.slots.start,
            self.cached,
            self._positions[self.cached : end],
            [stop - start for start, stop in pairwise(edges)],
            self._edges[0] if self._edges else 0,
        )
