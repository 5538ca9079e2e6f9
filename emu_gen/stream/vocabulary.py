"""Where each kind of token sits among the ids."""

from dataclasses import dataclass

EXTRA_TOKENS = 205
SPECIAL_TOKENS = 3 + EXTRA_TOKENS + 3


class _Special:
    """An id at a fixed distance after the text table."""

    def __init__(self, offset: int) -> None:
        self.offset = offset

    def __get__(self, vocabulary: "Vocabulary", owner: type) -> int:
        return vocabulary.text_size + self.offset


def _extra(index: int) -> _Special:
    return _Special(3 + index)


@dataclass(frozen=True)
class Vocabulary:
    """Text ids, then the special ids, then one id a code. The defaults are Emu3.5's."""

    text_size: int = 151_643
    codebook_size: int = 131_072
    digits: tuple[int, ...] = tuple(range(15, 25))  # the ids of "0" to "9"
    star: int = 9  # the id of "*"

    padding = _Special(0)
    image_cot_start = _extra(50)
    image_cot_end = _extra(51)
    global_cot_start = _extra(60)
    global_cot_end = _extra(61)
    answer_start = _extra(100)
    answer_end = _extra(101)
    row_end = _extra(200)
    frame_end = _extra(201)  # only the older Emu3 writes it
    sequence_start = _extra(203)
    sequence_end = _extra(204)
    header_end = _Special(3 + EXTRA_TOKENS)
    image_start = _Special(4 + EXTRA_TOKENS)
    image_end = _Special(5 + EXTRA_TOKENS)
    first_code = _Special(SPECIAL_TOKENS)

    @property
    def size(self) -> int:
        return self.first_code + self.codebook_size
