"""How the user's files are to be read, and the training examples that they hold."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from PIL.Image import Image

from emu_gen.errors import InputError
from emu_gen.io import files
from emu_gen.media.pictures import open_picture
from emu_gen.media.story_file import read_story
from emu_gen.stream.parser import TextKind

_MAX_BYTES = 2**30
_SHOWN_FAULTS = 100
_TEST_SPLIT = re.compile(
    r"(test(ing)?|val(id(ation)?)?|eval(uation)?)([-_ ]?(set|split|data|images?|\d+))?",
    re.IGNORECASE,
)


def is_test_split(name: str) -> bool:
    return bool(_TEST_SPLIT.fullmatch(name.strip()))


@dataclass(frozen=True)
class DataSource:
    path: Path
    prompt: str | None = None  # for pictures that have no caption
    story_task: str = "story"
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by `metadata.ROLES`
    encoding: str | None = None
    caption_lines: str | None = None  # "join" or "alternatives"

    def prompts_in(self, caption: str) -> list[str]:
        """The prompts that a caption stands for. Raises ValueError if that is not clear."""
        lines = [line.strip() for line in caption.split("\n") if line.strip()]
        if len(lines) < 2 or self.caption_lines == "join":
            return [caption or self.prompt or ""]
        if self.caption_lines is None:
            raise ValueError(
                "the caption has several lines. Give --caption-lines join if they are one text, "
                "or --caption-lines alternatives if each is a caption of its own."
            )
        return lines


class PictureFile(NamedTuple):
    """Where a picture is. Its content is read when needed, so a large data set fits in memory."""

    path: Path
    place: int | None = None  # among the pictures of a story file, references first

    def read(self) -> bytes:
        content = files.read_bytes(self.path, _MAX_BYTES)
        if self.place is None:
            return content
        story = read_story(content, str(self.path))
        return [*story.references, *(p for p in story.parts if isinstance(p, bytes))][self.place]

    def open(self, content: bytes | None = None) -> Image:
        """`content` is what `read` gave, where the picture must be of those very bytes."""
        return open_picture(self.read() if content is None else content, name=str(self))

    def __str__(self) -> str:
        return str(self.path) + ("" if self.place is None else f", picture {self.place + 1}")


class TextPart(NamedTuple):
    kind: TextKind
    text: str


@dataclass(frozen=True)
class Example:
    name: str  # its file within the data, and its line if it is a row of a table
    task: str
    prompt: str
    references: tuple[PictureFile, ...]
    answer: tuple[TextPart | PictureFile, ...]
    is_complete: bool = True  # False for a story that was stopped, which must not teach an ending
    alternatives: tuple[str, ...] = ()  # further prompts. Each use of the example picks one of all

    @classmethod
    def of_picture(
        cls, name: str, prompts: Sequence[str], references: Sequence[Path], answer: Path
    ) -> "Example":
        task, pictures = "x2i" if references else "t2i", tuple(map(PictureFile, references))
        return cls(name, task, prompts[0], pictures, (PictureFile(answer),), True, (*prompts[1:],))

    @property
    def prompts(self) -> tuple[str, ...]:
        return self.prompt, *self.alternatives

    @property
    def pictures(self) -> list[PictureFile]:
        return [*self.references, *(p for p in self.answer if isinstance(p, PictureFile))]


def faults_error(data: Path, faults: list[str]) -> InputError:
    if len(faults := list(dict.fromkeys(faults))) == 1:
        return InputError(faults[0])
    more = [f"and {len(faults) - _SHOWN_FAULTS:,} more"] if len(faults) > _SHOWN_FAULTS else []
    heading = f"{data} has {len(faults):,} faults:"
    return InputError("\n- ".join([heading, *faults[:_SHOWN_FAULTS], *more]))
