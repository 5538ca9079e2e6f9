"""What the scheduler asks of one pass, as plain numbers. The runner turns them into tensors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from emu_gen.engine.sampling import Sampling
from emu_gen.stream.grammar import Allowed

if TYPE_CHECKING:
    from emu_gen.engine.processing import Processing


class Feed(NamedTuple):
    """Tokens to append to a sequence in the KV cache."""

    tokens: Sequence[int]
    start: int  # the sequence's first slot
    cached: int  # its tokens before these
    # If empty, they follow on from `cached`. Outside a block, no token sees a later position.
    positions: Sequence[int] = ()
    blocks: Sequence[int] = ()  # the lengths of the last runs of tokens, which are not causal
    prefix: int = 0  # the sequence's tokens before its first block
    # The indices of its tokens that are also, in order, the last tokens of the next feed.
    paired: Sequence[int] = ()


class Draw(NamedTuple):
    """Tokens to sample, each from hidden states of the same pass."""

    # For each token, the rows that its scores come from. They are negative, and count from the end
    # of each branch's feed. `read_out` says how they are combined.
    reads: Sequence[tuple[int, ...]]
    keys: Sequence[int]  # of each token's noise
    allowed: Allowed
    sampling: Sampling
    guidance: "float | Processing"
    positions: Sequence[int] = ()  # of each token in the answer
    logprobs: bool = False  # whether to report each token's log-probability
    targets: Sequence[int] = ()  # codes to take in place of samples, when a picture is scored


class Samples(NamedTuple):
    """What a draw gave."""

    ids: list[int]  # codes inside an image, token ids outside
    # Unguided, before temperature and top-k, among all that is allowed. Empty unless asked for.
    logprobs: list[float]


class Work(NamedTuple):
    """One job's part of a pass. Prefill has no draw."""

    feeds: Sequence[Feed]  # the conditional branch first
    draw: Draw | None = None
