"""One answer in the making: what to feed next, and what the samples mean. No tensors."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from emu_gen.engine.sampling import NOT_FINITE, Sampling, noise_key
from emu_gen.engine.window import FILLS, AutoWindow, Guesses, PassCost
from emu_gen.errors import EmuError
from emu_gen.stream.grammar import Allowed, Phase
from emu_gen.stream.parser import ImageSegment
from emu_gen.stream.prompt import Prompt
from emu_gen.stream.rules import Answer, Rules
from emu_gen.stream.vocabulary import Vocabulary


@dataclass(frozen=True)
class JobSpec:
    prompt: Prompt
    rules: Rules
    seed: int
    guidance: float
    codes: Sampling
    text: Sampling
    window: int | None = None  # None chooses pass by pass
    reference: ImageSegment | None = None  # a first guess at the image
    fills: tuple[str, ...] = FILLS

    @property
    def prompts(self) -> tuple[tuple[int, ...], ...]:
        """Text is never guided, and at guidance 1 the unconditional branch cancels out."""
        if self.guidance == 1 or self.rules.max_images == 0:
            return (self.prompt.conditional,)
        return self.prompt.conditional, self.prompt.unconditional

    def room(self, max_positions: int, max_slots: int | None = None) -> int:
        """The most tokens that the answer can use, within the positions and the cache."""
        room = self.rules.most_tokens(max_positions - max(map(len, self.prompts)))
        if max_slots is None:
            return room
        return bisect_right(range(room + 1), max_slots, key=lambda n: sum(self.slots(n))) - 1

    def slots(self, room: int) -> list[int]:
        """The cache that each branch needs for an answer of `room` tokens."""
        added = (room, self.rules.most_image_tokens(room))
        return [len(prompt) + n for prompt, n in zip(self.prompts, added, strict=False)]


class Feed(NamedTuple):
    """Tokens to append to a cached sequence."""

    tokens: Sequence[int]
    start: int  # the sequence's first slot
    cached: int


class Draw(NamedTuple):
    """Positions to sample, each after one of the last tokens of the branches' feeds."""

    places: Sequence[int]  # negative, counting from a feed's end
    keys: Sequence[int]
    allowed: Allowed
    sampling: Sampling
    guidance: float


class Work(NamedTuple):
    feeds: Sequence[Feed]  # the conditional branch first
    draw: Draw | None = None


@dataclass
class Branch:
    """Tokens known and tokens cached. Rolling back is lowering `cached`."""

    tokens: list[int]
    prefill: int  # the prompt but for its last token, which is fed with the first draw
    start: int = 0
    cached: int = 0

    def feed(self, guesses: Sequence[int] = ()) -> Feed:
        return Feed([*self.tokens[self.cached :], *guesses], self.start, self.cached)


@dataclass
class Tally:
    passes: int = 0  # those that sample
    seconds: dict[str, float] = field(default_factory=lambda: {"prefill": 0.0, "sample": 0.0})

    def add(self, sampled: bool, seconds: float) -> None:
        self.passes += sampled
        self.seconds["sample" if sampled else "prefill"] += seconds


class Job:
    def __init__(self, spec: JobSpec, vocabulary: Vocabulary, room: int, cost: PassCost) -> None:
        self.spec, self.room = spec, room
        self.answer = Answer(vocabulary, spec.rules, room)
        self.branches = [Branch(list(prompt), len(prompt) - 1) for prompt in spec.prompts]
        self.tally = Tally()
        self.error: EmuError | None = None
        self._vocabulary = vocabulary
        self._auto = AutoWindow(cost, spec.rules.smallest_grid.codes)
        self._guesses: Guesses | None = None
        self._reference = spec.reference
        self._in_image = False  # as far as the branches have been told
        self._told = 0
        self._chosen = (1, 1)  # the last window, and the jobs that shared its pass
        self._tell_branches()

    @property
    def done(self) -> bool:
        return self.answer.ended is not None or self.error is not None

    @property
    def prefilled(self) -> bool:
        return all(branch.cached >= branch.prefill for branch in self.branches)

    def prefill(self, limit: int) -> Work:
        """Up to `limit` tokens of the prompts."""
        feeds = []
        for branch in self.branches:
            tokens = branch.tokens[branch.cached : min(branch.prefill, branch.cached + limit)]
            feeds.append(Feed(tokens, branch.start, branch.cached))
            limit -= len(tokens)
        return Work(feeds)

    def next_work(self, jobs: int) -> Work:
        spec, position = self.spec, len(self.answer.tokens)
        if self._guesses is None:
            draw = Draw([-1], [noise_key(spec.seed, position)], self.answer.allowed(), spec.text, 1)
            return Work([self.branches[0].feed()], draw)
        window = spec.window or self._auto.choose(jobs)
        self._chosen = (window, jobs)
        # The window counts every token fed, row ends too, so that a pass fills its bucket exactly.
        pending = max(len(branch.tokens) - branch.cached for branch in self.branches)
        tokens, offsets = self._guess(self._guesses, window - pending)
        places = [offset - len(tokens) - 1 for offset in offsets]
        keys = [noise_key(spec.seed, position + offset) for offset in offsets]
        draw = Draw(places, keys, self.answer.allowed(), spec.codes, spec.guidance)
        return Work([branch.feed(tokens) for branch in self.branches], draw)

    def _guess(self, guesses: Guesses, limit: int) -> tuple[list[int], list[int]]:
        """Guessed tokens, and for each position to sample, how many of them come before it."""
        tokens: list[int] = []
        offsets = [0]
        for place in range(guesses.settled, guesses.grid.codes - 1):
            ends_row = (place + 1) % guesses.grid.columns == 0
            if len(tokens) + 1 + ends_row > limit:
                break
            tokens.append(self._vocabulary.first_code + guesses.guess(place))
            if ends_row:
                tokens.append(self._vocabulary.row_end)
            offsets.append(len(tokens))
        return tokens, offsets

    def accept(self, work: Work, samples: Sequence[int]) -> None:
        """`samples` are codes inside an image, and ids outside."""
        if work.draw is None:
            for branch, feed in zip(self.branches, work.feeds, strict=True):
                branch.cached += len(feed.tokens)
            return
        if NOT_FINITE in samples:
            self.error = EmuError(
                "the model's scores are not finite. Use --dtype bfloat16 or float32, and check "
                "the weights with `emu-gen check --self-test`."
            )
            return
        if self._guesses is not None:
            samples = [self._vocabulary.first_code + c for c in self._guesses.settle(samples)]
            self._auto.record(self._chosen[0], len(samples), self._chosen[1])
        # The cache is right up to the token that the last settled sample was drawn after.
        wrong = -1 - work.draw.places[len(samples) - 1]
        for branch, feed in zip(self.branches, work.feeds, strict=False):
            branch.cached += len(feed.tokens) - wrong
        for token in samples:
            self.answer.push(token)
        self._tell_branches()

    def _tell_branches(self) -> None:
        """The unconditional branch receives the images and none of the text."""
        v, grammar = self._vocabulary, self.answer.grammar
        for token in self.answer.tokens[self._told :]:
            self._in_image |= token == v.image_start
            for branch in self.branches if self._in_image else self.branches[:1]:
                branch.tokens.append(token)
            if token == v.image_end and self._guesses is not None:
                # A story's next picture tends to resemble this one.
                self._reference = ImageSegment(self._guesses.grid, tuple(self._guesses.codes))
                self._in_image, self._guesses = False, None
        self._told = len(self.answer.tokens)
        if grammar.phase is Phase.IMAGE and self._guesses is None:
            reference = self._reference
            codes = reference.codes if reference and reference.grid == grammar.grid else ()
            self._guesses = Guesses(grammar.grid, codes, self.spec.fills)
