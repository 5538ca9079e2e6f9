"""One answer while it is generated: what to feed next, and what the samples mean. No tensors."""

import math
from dataclasses import dataclass, field

from emu_gen.engine.branch import Branch, common_ending
from emu_gen.engine.cost import PassCost
from emu_gen.engine.methods.base import Method
from emu_gen.engine.processing import Processing
from emu_gen.engine.sampling import NOT_FINITE, noise_key
from emu_gen.engine.spec import JobSpec
from emu_gen.engine.work import Draw, Feed, Samples, Work
from emu_gen.errors import EmuError
from emu_gen.messages import Option
from emu_gen.stream.grammar import Phase
from emu_gen.stream.rules import Answer
from emu_gen.stream.vocabulary import Vocabulary

# Text tokens to reserve cache for at a time. It covers the default limit on the text before a
# picture, so a single picture reserves only once.
TEXT_RESERVE = 1026


@dataclass
class Usage:
    passes: int = 0  # those that sample
    seconds: dict[str, float] = field(default_factory=lambda: {"prefill": 0.0, "sample": 0.0})

    def add(self, sampled: bool, seconds: float) -> None:
        self.passes += sampled
        self.seconds["sample" if sampled else "prefill"] += seconds


class Job:
    """A token that both branches receive is always fed to both in one pass, as a pair. So how a
    product rounds it depends on no window, prefill chunk or eviction."""

    def __init__(
        self, spec: JobSpec, vocabulary: Vocabulary, room: int, method: type[Method], cost: PassCost
    ) -> None:
        """`room` is the most tokens that the answer may have."""
        self.spec, self.room = spec, room
        self.answer = Answer(vocabulary, spec.rules, room)
        ending = common_ending(spec.prompts) if len(spec.prompts) > 1 else 1
        self.branches = [Branch(prompt, ending) for prompt in spec.prompts]
        self.method = method(spec, vocabulary, self.answer, self.branches, cost)
        self.usage = Usage()
        self.error: EmuError | None = None
        self.reserved = 0  # tokens of the answer that the branches' slots have room for
        self._vocabulary = vocabulary
        self._logprobs: dict[int, float] = {}  # by position in the answer
        self._copied = 0  # tokens of the answer that the branches have received
        self._phase = Phase.TEXT  # after those tokens
        self._first_code = 0  # the position in the answer where the latest image's codes begin
        self._text: set[int] = set()  # the indices of the tokens that only the first branch has
        self._extend_branches()

    @property
    def done(self) -> bool:
        return self.answer.ended is not None or self.error is not None

    @property
    def has_prompts_cached(self) -> bool:
        return all(branch.cached >= branch.shared for branch in self.branches)

    @property
    def prefilled(self) -> bool:
        return self.has_prompts_cached and self.branches[0].cached >= self.branches[0].prefill_end

    @property
    def needs_more_cache(self) -> bool:
        return self.answer.committed_length > self.reserved

    def next_reservation(self) -> int:
        """The answer's length at the end of its next picture. Reserving cache for a whole story at
        once would keep every other job waiting."""
        length = self.answer.committed_length
        if self._phase is not Phase.IMAGE:
            length += TEXT_RESERVE + self.answer.next_image_length
        return min(length, self.room)

    def prefill(self, limit: int) -> Work:
        """Up to `limit` tokens of those that are known and not cached. The prompts come first."""
        if not self.has_prompts_cached:
            feeds = []
            for branch in self.branches:
                feeds.append(branch.feed_until(min(branch.shared, branch.cached + limit)))
                limit -= len(feeds[-1].tokens)
            return Work(feeds)
        conditional, *others = self.branches
        feed = self._paired(conditional.prefill(max(1, limit // len(self.branches))))
        ends = (other.cached + len(feed.paired) for other in others)
        return Work([feed, *map(Branch.feed_until, others, ends)])

    def _paired(self, feed: Feed) -> Feed:
        """Marks the tokens of a conditional feed that the other branch receives too."""
        if len(self.branches) == 1:
            return feed
        indices = range(len(feed.tokens))
        return feed._replace(paired=[n for n in indices if feed.cached + n not in self._text])

    def next_work(self, jobs: int) -> Work:
        """`jobs` share the pass."""
        (first, *others), draw = (
            self.method.next_work(jobs) if self._phase is Phase.IMAGE else self._text_work()
        )
        assert draw is not None
        given, first_code = self.spec.given, self._vocabulary.first_code
        targets = [given[position] - first_code for position in draw.positions] if given else ()
        draw = draw._replace(logprobs=self.spec.logprobs, targets=targets)
        if self._phase is Phase.IMAGE and (processor := self.spec.logits_processor) is not None:
            stride = self.answer.grammar.grid.columns + 1  # A row ends with a token of its own.
            places = [divmod(position - self._first_code, stride) for position in draw.positions]
            draw = draw._replace(guidance=Processing(processor, places))
        return Work([self._paired(first), *others], draw)

    def _text_work(self) -> Work:
        # As in BAAI's code, a header is not guided but has the codes' sampling settings.
        sampling = self.spec.codes if self._phase is Phase.HEADER else self.spec.text
        position = len(self.answer.tokens)
        keys = [noise_key(self.spec.seed, position)]
        draw = Draw([(-1,)], keys, self.answer.allowed(), sampling, 1, [position])
        return Work([branch.feed() for branch in self.branches], draw)

    def logprobs(self) -> list[float]:
        """One for each token of the answer. A forced token was never drawn, and has 0."""
        return [self._logprobs.get(position, 0.0) for position in range(len(self.answer.tokens))]

    def accept(self, work: Work, samples: Samples) -> None:
        if NOT_FINITE in samples.ids and work.draw and isinstance(work.draw.guidance, Processing):
            self.error = work.draw.guidance.error()
            return
        if NOT_FINITE in samples.ids or not all(map(math.isfinite, samples.logprobs)):
            self.error = EmuError(
                "the model's scores are not finite. Use ",
                Option("dtype", "bfloat16"),
                " or float32, and check the weights with `emu-gen check --self-test`.",
            )
            return
        if work.draw is not None and work.draw.logprobs:
            # A position is drawn again until its token is final, so the last value stays.
            self._logprobs.update(zip(work.draw.positions, samples.logprobs, strict=True))
        if work.draw is not None and self._phase is Phase.IMAGE:
            self.method.accept(work, samples.ids)
        else:
            for branch, feed in zip(self.branches, work.feeds, strict=True):
                branch.cached += len(feed.tokens)
            for token in samples.ids:
                self.answer.push(token)
        self._extend_branches()

    def _extend_branches(self) -> None:
        """Adds the answer's new tokens. The unconditional branch receives only the images."""
        v = self._vocabulary
        for position, token in enumerate(self.answer.tokens[self._copied :], self._copied):
            if token == v.image_start:
                self._phase = Phase.HEADER
            if self._phase is Phase.TEXT:
                self._text.add(len(self.branches[0].tokens))
                self.branches[0].tokens.append(token)
            elif self._phase is Phase.HEADER or self.method.FEEDS_STREAM:
                for branch in self.branches:
                    branch.tokens.append(token)
            if token == v.header_end:
                self._phase, self._first_code = Phase.IMAGE, position + 1
                self.method.begin_image()
            elif token == v.image_end:
                self._phase = Phase.TEXT
        self._copied = len(self.answer.tokens)
