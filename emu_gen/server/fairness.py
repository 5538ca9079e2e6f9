"""Shares the engine between requests, so that a large `n` or a long story starves nobody.

A request's first answer joins the engine's queue at once. Its other answers use only the room that
no other request needs, and they are paused when one does. A story is paused after each picture if
others are waiting. A paused answer keeps its tokens, so going on costs one prefill.
"""

from collections import Counter
from collections.abc import Collection

from emu_gen.server.submission import AnswerKey

TEXT_TURN = 1024  # passes of text that count as one picture


def next_to_start(
    outside: Collection[AnswerKey],
    inside: Collection[AnswerKey],
    waiting: int,
    blocked: bool,
    batch_size: int,
) -> AnswerKey | None:
    """The answer to hand to the engine next, if any.

    `outside` is in order of arrival. `waiting` counts those `inside` that are not running, and
    `blocked` says whether the last pass had no room for some of them.
    """
    if not outside:
        return None
    shares = Counter(key.submission for key in inside)
    submission = min((key.submission for key in outside), key=shares.__getitem__)
    # Starting an answer encodes its references, so only a batch of them is started ahead.
    has_room = (
        not blocked and len(inside) < batch_size if shares[submission] else waiting < batch_size
    )
    own = [key for key in outside if key.submission is submission]
    return min(own, key=lambda key: key.number) if has_room else None


def next_to_pause(
    inside: Collection[AnswerKey], waiting: Collection[AnswerKey]
) -> AnswerKey | None:
    """An answer of the request that has the most, if some request has none running."""
    served = {key.submission for key in inside if key not in waiting}
    if all(key.submission in served for key in waiting):
        return None
    [(largest, share)] = Counter(key.submission for key in inside).most_common(1)
    own = [key for key in inside if key.submission is largest]
    return max(own, key=lambda key: (key in waiting, key.number)) if share > 1 else None
