"""What may come next in an answer. The sampler and the parser both ask here."""

import operator
from dataclasses import dataclass
from enum import Enum, auto

from emu_gen.errors import StreamError
from emu_gen.sizes import MAX_SIDE, Grid
from emu_gen.stream.vocabulary import Vocabulary


@dataclass(frozen=True)
class Allowed:
    """A range of ids (all the text or all the codes), and single ids beside it."""

    span: range = range(0)
    ids: tuple[int, ...] = ()

    def __contains__(self, token: int) -> bool:
        return token in self.span or token in self.ids

    @property
    def forced(self) -> int | None:
        return self.ids[0] if len(self.ids) == 1 and not self.span else None


class Phase(Enum):
    TEXT = auto()
    HEADER = auto()
    IMAGE = auto()
    CLOSING = auto()  # after the answer's end
    ENDED = auto()  # after the sequence's end


class Grammar:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = v = vocabulary
        self.phase = Phase.TEXT
        self.position = 0  # tokens pushed
        self.block_end: int | None = None  # the id that closes the open reasoning block
        self.header = ""
        self.grid = Grid(0, 0)  # of the open image, or of the last one
        self.row = self.column = 0  # rows finished, and codes in the open row
        self._blocks = {v.global_cot_start: v.global_cot_end, v.image_cot_start: v.image_cot_end}
        self._letters = {v.star: "*"} | {token: str(n) for n, token in enumerate(v.digits)}
        text = range(v.text_size)
        self._text: dict[int | None, Allowed] = {  # by the id that closes the open block
            None: Allowed(text, (*self._blocks, v.image_start, v.answer_end, v.sequence_end)),
            **{end: Allowed(text, (end,)) for end in self._blocks.values()},
        }
        self._codes = Allowed(range(v.first_code, v.size))

    @property
    def place(self) -> int:
        """How many codes the open image has."""
        return self.row * self.grid.columns + self.column

    def allowed(self) -> Allowed:
        v = self.vocabulary
        if self.phase is Phase.IMAGE:
            if self.column < self.grid.columns:
                return self._codes
            return Allowed(ids=(v.row_end if self.row + 1 < self.grid.rows else v.image_end,))
        if self.phase is Phase.TEXT:
            return self._text[self.block_end]
        if self.phase is Phase.HEADER:
            side = self.header.rpartition("*")[2]
            ids = [token for n, token in enumerate(v.digits) if 0 < int(f"{side}{n}") <= MAX_SIDE]
            if side:
                ids.append(v.header_end if "*" in self.header else v.star)
            return Allowed(ids=tuple(ids))
        # Batched generation pads the shorter answers.
        return Allowed(ids=(v.sequence_end, v.padding))

    def push(self, token: int) -> None:
        token = operator.index(token)  # a range searches item by item for a numpy integer
        if token not in self.allowed():
            raise self._error(self._explain(token))
        v = self.vocabulary
        self.position += 1
        if self.phase is Phase.IMAGE:
            if token >= v.first_code:
                self.column += 1
            else:
                self.row, self.column = self.row + 1, 0
                self.phase = Phase.IMAGE if token == v.row_end else Phase.TEXT
        elif token == v.header_end:
            self.grid = Grid(*map(int, self.header.split("*")))
            self.phase, self.row, self.column = Phase.IMAGE, 0, 0
        elif self.phase is Phase.HEADER:
            self.header += self._letters[token]
        elif token == v.image_start:
            self.phase, self.header = Phase.HEADER, ""
        elif token == v.answer_end:
            self.phase = Phase.CLOSING
        elif token == v.sequence_end:
            self.phase = Phase.ENDED
        elif token >= v.text_size:
            self.block_end = self._blocks.get(token)

    def finish(self) -> None:
        """Raises unless the stream may stop here. The closing tokens are optional."""
        if self.phase is Phase.HEADER:
            raise self._error("the size is incomplete")
        if self.phase is Phase.IMAGE:
            done, total = self.place, self.grid.codes
            if done == total:
                raise self._error("the image has all its codes but no image end")
            raise self._error(f"the image ends after {done} of {total} codes")
        if self.block_end is not None:
            raise self._error("a reasoning block is not closed")

    def _error(self, cause: str) -> StreamError:
        return StreamError(
            cause, self.position, self.row + 1 if self.phase is Phase.IMAGE else None
        )

    def _explain(self, token: int) -> str:
        v = self.vocabulary
        if not 0 <= token < v.size:
            if token < 0:
                return f"{token} is no id"
            return f"code {token - v.first_code}, but the codebook has {v.codebook_size} codes"
        if self.phase is Phase.HEADER:
            return self._explain_header(token)
        if self.phase is Phase.IMAGE:
            return self._explain_image(token)
        if self.phase is not Phase.TEXT:
            return "a token after the end of the answer"
        if token >= v.first_code:
            return "a code outside an image"
        if token == v.image_end:
            return "image end without image start"
        if token in (v.row_end, v.header_end, v.frame_end):
            return "a part of an image outside an image"
        if self.block_end is not None:
            return "a reasoning block is not closed"
        if token in self._blocks.values():
            return "the end of a reasoning block without its start"
        if token in (v.sequence_start, v.answer_start):
            return "a part of the prompt. Give only what follows the answer's start, <|extra_100|>"
        return f"the special id {token} has no place in an answer"

    def _explain_header(self, token: int) -> str:
        if token >= self.vocabulary.first_code:
            return "a code inside the header"
        if token not in self.vocabulary.digits:
            return "the size is not ROWS*COLUMNS"
        if self.header.rpartition("*")[2]:
            return f"the size is above the limit of {MAX_SIDE} tokens a side"
        return "a side is zero, or starts with a zero"

    def _explain_image(self, token: int) -> str:
        v, (rows, columns), row = self.vocabulary, self.grid, self.row + 1
        if token >= v.first_code:
            return f"row {row} has more than {_count(columns, 'code')}"
        if token < v.text_size:
            return "text inside an image"
        if token == v.image_start:
            return "image start inside an image"
        if token == v.frame_end:
            return "a frame end: this is the older Emu3 layout"
        if token not in (v.row_end, v.image_end):
            return f"the special id {token} inside an image"
        if self.column < columns:
            return f"row {row} has {_count(self.column, 'code')}, the header says {columns}"
        if token == v.image_end:
            return f"{_count(row, 'row')}, the header says {rows}"
        return (
            f"more than {_count(rows, 'row')}, or a row end after the last row: "
            "this is the older Emu3 layout"
        )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def header_tokens(vocabulary: Vocabulary, grid: Grid) -> list[int]:
    """ROWS*COLUMNS and the header's end."""
    letters = [vocabulary.star if c == "*" else vocabulary.digits[int(c)] for c in str(grid)]
    return [*letters, vocabulary.header_end]
