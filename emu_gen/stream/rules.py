"""The grammar, narrowed to what one request wants: the size, the number of images, the length."""

from dataclasses import dataclass, field

from emu_gen.sizes import Grid
from emu_gen.stream.grammar import Allowed, Grammar, Phase, header_tokens
from emu_gen.stream.vocabulary import Vocabulary


@dataclass(frozen=True)
class Rules:
    grid: Grid | None  # None lets the model write the first header, which later images repeat
    needs_image: bool = True  # the answer cannot end before an image
    max_images: int | None = 1  # 0 allows text only
    max_text_tokens: int | None = None  # in a row
    size_digits: int = 2  # a side, where the model writes the header
    # For each place of `grid` in raster order, the code that it is forced to, or None to sample it.
    fixed_codes: tuple[int | None, ...] = field(default=(), repr=False)

    @property
    def smallest_grid(self) -> Grid:
        return self.grid or Grid(10 ** (self.size_digits - 1), 10 ** (self.size_digits - 1))

    @property
    def largest_grid(self) -> Grid:
        return self.grid or Grid(10**self.size_digits - 1, 10**self.size_digits - 1)

    @property
    def fewest_tokens(self) -> int:
        """The least room that makes the request worth running."""
        return 2 if self.max_images == 0 else self.smallest_grid.tokens

    def most_image_tokens(self, room: int) -> int:
        if self.max_images is None:
            return room
        return min(room, self.max_images * self.largest_grid.tokens)

    def most_tokens(self, room: int) -> int:
        if self.max_images is None or self.max_text_tokens is None:
            return room
        # After its last token a text may need two more: a closing marker, or the two ends.
        text = max(self.max_images, 1) * (self.max_text_tokens + 2)
        return min(room, text + self.most_image_tokens(room))


class Answer:
    """The tokens so far. Forced ones are added at once, so what comes next is always a choice."""

    def __init__(self, vocabulary: Vocabulary, rules: Rules, room: int) -> None:
        self.grammar = Grammar(vocabulary)
        self.tokens: list[int] = []
        self.images = 0
        # Why it ended: "complete", "max_images", "max_text_tokens" or "context".
        self.ended: str | None = None
        self._vocabulary, self._rules, self._room = vocabulary, rules, room
        self._grid = rules.grid
        self._text_run = 0
        self._advance()

    def push(self, token: int) -> None:
        self._add(token)
        self._advance()

    def allowed(self) -> Allowed:
        allowed, phase = self.grammar.allowed(), self.grammar.phase
        if phase is Phase.TEXT:
            return self._in_text(allowed)
        if phase is Phase.HEADER:
            return self._in_header(allowed)
        if phase is Phase.CLOSING:
            return Allowed(ids=(self._vocabulary.sequence_end,))
        fixed = self._rules.fixed_codes
        if fixed and allowed.span and (code := fixed[self.grammar.place]) is not None:
            return Allowed(ids=(self._vocabulary.first_code + code,))
        return allowed

    @property
    def committed_length(self) -> int:
        """The length that the answer is sure to reach: one more token, or the open image's end."""
        grammar = self.grammar
        if grammar.phase is not Phase.IMAGE:
            return len(self.tokens) + 1
        (rows, columns), row, column = grammar.grid, grammar.row, grammar.column
        return len(self.tokens) + (rows - row) * (columns + 1) - column

    @property
    def next_image_length(self) -> int:
        """In tokens. It is 0 where no image can come, or the model has yet to choose a size."""
        return self._grid.tokens if self._grid and self._rules.max_images != 0 else 0

    @property
    def _left(self) -> int:
        return self._room - len(self.tokens)

    @property
    def _image_cost(self) -> int:
        return (self._grid or self._rules.smallest_grid).tokens

    def _add(self, token: int) -> None:
        v = self._vocabulary
        if token == v.image_start and self._left < self._image_cost:
            self.ended = "context"
            return
        self.grammar.push(token)
        self.tokens.append(token)
        self._text_run += 1
        if token == v.image_end:
            self._grid, self._text_run, self.images = self.grammar.grid, 0, self.images + 1

    def _advance(self) -> None:
        while self.ended is None:
            self.ended = self._reason_to_end()
            if self.ended is not None or (forced := self.allowed().forced) is None:
                return
            self._add(forced)

    def _reason_to_end(self) -> str | None:
        rules, grammar = self._rules, self.grammar
        if grammar.phase is Phase.ENDED or (grammar.phase is Phase.CLOSING and not self._left):
            return "complete"
        if grammar.phase is not Phase.TEXT or grammar.block_end is not None:
            return None
        if self.images and self.images == rules.max_images:
            return "complete" if rules.needs_image else "max_images"
        if rules.max_images == 0 and self._text_is_full:
            return "max_text_tokens"
        return None if self._left else "context"

    @property
    def _text_is_full(self) -> bool:
        limit = self._rules.max_text_tokens
        return limit is not None and self._text_run >= limit

    def _in_text(self, allowed: Allowed) -> Allowed:
        v, block_end = self._vocabulary, self.grammar.block_end
        owes_image = self._rules.needs_image and not self.images
        spare = self._left - (self._image_cost if owes_image else 0)
        if block_end is not None:
            return Allowed(ids=(block_end,)) if self._text_is_full or spare <= 1 else allowed
        if self._text_is_full or spare <= 0:
            return Allowed(ids=(v.image_start,))
        barred: set[int] = set()
        if owes_image:
            barred |= {v.answer_end, v.sequence_end}
        if self._rules.max_images == 0:
            barred.add(v.image_start)
        if spare < 2:  # no room to close a block
            barred |= {v.global_cot_start, v.image_cot_start}
        return Allowed(allowed.span, tuple(token for token in allowed.ids if token not in barred))

    def _in_header(self, allowed: Allowed) -> Allowed:
        v, header, digits = self._vocabulary, self.grammar.header, self._rules.size_digits
        if self._grid is not None:
            return Allowed(ids=(header_tokens(v, self._grid)[len(header)],))
        if len(header.rpartition("*")[2]) == digits:
            return Allowed(ids=(v.header_end if "*" in header else v.star,))
        smallest = str(self._rules.smallest_grid)
        room = self._left + len(header) + 1  # from the image's start

        def fits(digit: int) -> bool:
            rows, columns = f"{header}{digit}{smallest[len(header) + 1 :]}".split("*")
            return Grid(int(rows), int(columns)).tokens <= room

        return Allowed(ids=tuple(t for n, t in enumerate(v.digits) if t in allowed and fits(n)))
