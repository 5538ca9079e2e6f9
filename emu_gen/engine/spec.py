"""Everything that the engine needs to know of a request, and how much KV cache that takes."""

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from emu_gen.checkpoint.adapter_set import NO_ADAPTERS, AdapterSet
from emu_gen.engine.methods.window import FILLS
from emu_gen.engine.sampling import Sampling
from emu_gen.request import LogitsProcessor
from emu_gen.stream.parser import ImageSegment
from emu_gen.stream.prompt import Prompt
from emu_gen.stream.rules import Rules

if TYPE_CHECKING:
    from emu_gen.engine.methods.base import Method


def count_branches(guidance: float, rules: Rules, processor: "LogitsProcessor | None") -> int:
    """Text is never guided, and at guidance 1 the unconditional branch cancels out."""
    return 1 if (guidance == 1 and processor is None) or rules.max_images == 0 else 2


@dataclass(frozen=True)
class Lengths:
    """All that the size of a job depends on. It is known before the references are encoded."""

    prompts: tuple[int, ...]  # the length of each branch's prompt
    rules: Rules

    def room(self, max_positions: int, max_slots: int | None = None) -> int:
        """The most tokens that the answer can use, within the positions and the cache."""
        room = self.rules.most_tokens(max_positions - max(self.prompts))
        if max_slots is None:
            return room
        return bisect_right(range(room + 1), max_slots, key=lambda n: sum(self.slots(n))) - 1

    def slots(self, room: int) -> list[int]:
        """The cache that each branch needs for an answer of `room` tokens."""
        added = (room, self.rules.most_image_tokens(room))
        return [prompt + n for prompt, n in zip(self.prompts, added, strict=False)]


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
    logprobs: bool = False
    given: tuple[int, ...] = field(default=(), repr=False)  # the answer, if it is only scored
    lag: int | None = None  # of a wavefront
    logits_processor: "LogitsProcessor | None" = None  # in place of the guidance
    method: "type[Method] | None" = None  # None follows from the lag and the model
    adapters: AdapterSet = NO_ADAPTERS  # the switchable ones that it runs under

    @property
    def prompts(self) -> tuple[tuple[int, ...], ...]:
        both = self.prompt.conditional, self.prompt.unconditional
        return both[: count_branches(self.guidance, self.rules, self.logits_processor)]

    @property
    def lengths(self) -> Lengths:
        return Lengths(tuple(map(len, self.prompts)), self.rules)
