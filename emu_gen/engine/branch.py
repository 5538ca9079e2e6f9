"""One guidance branch of a job: the tokens that it knows, and how many of them are cached."""

from collections.abc import Sequence

from emu_gen.engine.work import Feed

# A sampling pass also feeds tokens that were forced. A longer run of them is fed as prefill first.
LONGEST_FORCED_RUN = 64


class Branch:
    """Lowering `cached` rolls back wrong guesses, and setting it to 0 evicts the branch."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self.tokens = list(prompt)
        # The prompt's last token is fed by the first sampling pass, which needs its hidden state.
        # Jobs with the same prompt can share the keys and values of all the tokens before it.
        self.shared = len(prompt) - 1
        self.cached = 0
        self.slots = range(0)  # reserved in the KV cache

    @property
    def prefill_end(self) -> int:
        """How many tokens have to be cached before the next sampling pass."""
        last = len(self.tokens) - 1
        return last if last - max(self.cached, self.shared) > LONGEST_FORCED_RUN else self.shared

    def prefill(self, limit: int) -> Feed:
        end = min(self.prefill_end, self.cached + limit)
        return Feed(self.tokens[self.cached : end], self.slots.start, self.cached)

    def feed(self, guesses: Sequence[int] = ()) -> Feed:
        return Feed([*self.tokens[self.cached :], *guesses], self.slots.start, self.cached)
