"""Segments to ids: the parser's inverse."""

from collections.abc import Iterable, Sequence

from emu_gen.errors import InputError
from emu_gen.sizes import Grid
from emu_gen.stream.grammar import header_tokens
from emu_gen.stream.parser import ImageSegment, Segment
from emu_gen.stream.vocabulary import Vocabulary


def image_tokens(vocabulary: Vocabulary, grid: Grid, codes: Sequence[int]) -> list[int]:
    """From image start to image end. `codes` count from 0, row by row."""
    v = vocabulary
    if not codes or len(codes) != grid.codes:
        raise InputError(f"a {grid} image needs {grid.codes} codes, not {len(codes)}")
    for code in (min(codes), max(codes)):
        if not 0 <= code < v.codebook_size:
            raise InputError(f"code {code}, but the codebook has {v.codebook_size} codes")
    ids, first_code = [v.image_start, *header_tokens(v, grid)], v.first_code
    for start in range(0, grid.codes, grid.columns):
        ids += [first_code + code for code in codes[start : start + grid.columns]]
        ids.append(v.row_end)
    ids[-1] = v.image_end  # no row end follows the last row
    return ids


def write(segments: Iterable[Segment], vocabulary: Vocabulary) -> list[int]:
    """The segments' ids. The closing tokens are left out, so they can stand inside a prompt."""
    v = vocabulary
    ids: list[int] = []
    for segment in segments:
        if isinstance(segment, ImageSegment):
            ids += image_tokens(v, segment.grid, segment.codes)
        elif segment.kind == "global_cot":
            ids += [v.global_cot_start, *segment.ids, v.global_cot_end]
        elif segment.kind == "image_cot":
            ids += [v.image_cot_start, *segment.ids, v.image_cot_end]
        else:
            ids += segment.ids
    return ids
