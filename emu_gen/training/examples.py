"""One training example, as it is read from the user's files."""

from dataclasses import dataclass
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

    def open(self) -> Image:
        if self.place is None:
            return open_picture(self.path)
        try:
            return open_picture(self.read())
        except InputError as error:
            raise InputError(f"{self}: ", error.message) from None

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

    @property
    def pictures(self) -> list[PictureFile]:
        return [*self.references, *(p for p in self.answer if isinstance(p, PictureFile))]


def faults_error(data: Path, faults: list[str]) -> InputError:
    if len(faults := list(dict.fromkeys(faults))) == 1:
        return InputError(faults[0])
    more = [f"and {len(faults) - _SHOWN_FAULTS:,} more"] if len(faults) > _SHOWN_FAULTS else []
    heading = f"{data} has {len(faults):,} faults:"
    return InputError("\n- ".join([heading, *faults[:_SHOWN_FAULTS], *more]))
