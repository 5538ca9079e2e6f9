"""What the engine asks of a decoding method."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from emu_gen.engine.branch import Branch
from emu_gen.engine.cost import PassCost
from emu_gen.engine.spec import JobSpec
from emu_gen.engine.work import Feed, Work
from emu_gen.stream.rules import Answer
from emu_gen.stream.vocabulary import Vocabulary

# Between them, feeds of these lengths use every graph that feeds of up to 64 tokens need.
WARM_UP_LENGTHS = (64, 48, 32, 24, 16, 8, 4, 2, 1)


class Draft(NamedTuple):
    """A picture that is further on than the answer's tokens show."""

    codes: Sequence[int | None]  # in raster order. None is still to be sampled
    diagonals: int  # that are finished


@dataclass
class Method(ABC):
    """Decodes the images of one job. The job itself samples the text and the headers."""

    # Whether the model is fed an image as the stream has it, row by row with row ends. If not, the
    # method itself adds the codes to the branches.
    FEEDS_STREAM: ClassVar[bool]

    spec: JobSpec
    vocabulary: Vocabulary
    answer: Answer
    branches: Sequence[Branch]
    cost: PassCost

    @abstractmethod
    def begin_image(self) -> None:
        """The answer has just completed a header."""

    @abstractmethod
    def next_work(self, jobs: int) -> Work:
        """What to feed and to sample in a pass that `jobs` share."""

    @abstractmethod
    def accept(self, work: Work, codes: Sequence[int]) -> None:
        """Takes that pass's samples, and pushes the codes that are now final to the answer."""

    def draft(self) -> Draft | None:
        """None where the finished rows are all that there is to show."""
        return None

    @staticmethod
    @abstractmethod
    def warm_up_passes(cost: PassCost) -> Iterator[tuple[Feed, tuple[int, ...]]]:
        """One branch's feed and a draw's reads, for each shape of pass that a lone job makes."""
