"""Ids to segments, one token at a time. The grammar does all the checking."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, TypeAlias

from emu_gen.sizes import Grid
from emu_gen.stream.grammar import Grammar
from emu_gen.stream.vocabulary import Vocabulary

if TYPE_CHECKING:
    from emu_gen.stream.tokenizer import Tokenizer

TextKind: TypeAlias = Literal["text", "global_cot", "image_cot"]

# Emu3.5's ids of tab, LF, CR, space, two spaces, two LFs and CRLF: the white space that can be
# recognised with no table at hand.
_BLANK_IDS = frozenset({197, 198, 201, 220, 256, 271, 319})


@dataclass(frozen=True)
class TextSegment:
    kind: TextKind
    ids: tuple[int, ...]
    text: str | None = None  # None where there is no tokenizer


@dataclass(frozen=True)
class ImageSegment:
    grid: Grid
    codes: tuple[int, ...]  # counted from 0, row by row

    kind: ClassVar[Literal["image"]] = "image"


Segment: TypeAlias = TextSegment | ImageSegment


class Parser:
    """A token that breaks the grammar raises StreamError and leaves the parser as it was."""

    def __init__(self, vocabulary: Vocabulary, tokenizer: "Tokenizer | None" = None) -> None:
        self.grammar = Grammar(vocabulary)
        self.segments: list[Segment] = []
        self.codes: list[int] = []  # of the open image
        self.kind: TextKind = "text"  # of the open text
        self._vocabulary, self._tokenizer = vocabulary, tokenizer
        self._ids: list[int] = []
        self._in_image = False
        self._kinds: dict[int, TextKind] = {
            vocabulary.global_cot_start: "global_cot",
            vocabulary.image_cot_start: "image_cot",
        }

    def push(self, token: int) -> Segment | None:
        """Returns the segment that this token completes."""
        v = self._vocabulary
        self.grammar.push(token)
        if token >= v.first_code:
            self.codes.append(token - v.first_code)
        elif token == v.image_end:
            image = ImageSegment(self.grammar.grid, tuple(self.codes))
            self.segments.append(image)
            self.codes, self._in_image = [], False
            return image
        elif self._in_image:
            pass  # the header and the row ends, which the grammar keeps count of
        elif token < v.text_size:
            self._ids.append(token)
        else:
            text = self._close_text()
            self.kind, self._in_image = self._kinds.get(token, "text"), token == v.image_start
            return text
        return None

    def finish(self) -> Segment | None:
        """Raises unless the stream may stop here. Returns the text that was still open."""
        self.grammar.finish()
        return self._close_text()

    def salvage(self) -> Segment | None:
        """Ends a stream that is cut off, with its open text or the open image's finished rows."""
        columns = self.grammar.grid.columns
        if not self._in_image:
            return self._close_text()
        if not self.codes or len(self.codes) < columns:
            return None
        grid = Grid(len(self.codes) // columns, columns)
        image = ImageSegment(grid, tuple(self.codes[: grid.codes]))
        self.segments.append(image)
        self.codes = []
        return image

    def _close_text(self) -> TextSegment | None:
        ids, self._ids = tuple(self._ids), []
        if not ids:
            return None
        text = self._tokenizer.decode(ids) if self._tokenizer else None
        if text is not None:
            blank = text.isspace()
        else:
            blank = self._vocabulary.text_size == Vocabulary.text_size and set(ids) <= _BLANK_IDS
        if blank:
            return None
        segment = TextSegment(self.kind, ids, text)
        self.segments.append(segment)
        return segment


def parse(
    ids: Iterable[int], vocabulary: Vocabulary, tokenizer: "Tokenizer | None" = None
) -> list[Segment]:
    parser = Parser(vocabulary, tokenizer)
    for token in ids:
        parser.push(token)
    parser.finish()
    return parser.segments
