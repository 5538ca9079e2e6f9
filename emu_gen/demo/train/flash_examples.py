"""Training examples for decoding along diagonals, which has whole grids and no text answers."""

from dataclasses import dataclass, replace
from random import Random

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from emu_gen.demo.prompts import Drawing
from emu_gen.demo.scenes import CELL, COLOURS, Scene, Shape, Size, lay_out
from emu_gen.demo.train.codes import Codes
from emu_gen.demo.train.examples import DemoExample, Examples
from emu_gen.families import flashar


@dataclass(frozen=True)
class GridBatch:
    """Examples of one size. Tokens are vocabulary ids."""

    prefixes: Tensor  # [batch, length]: the prompt and the header, padded on the right
    lengths: Tensor  # [batch]
    first_positions: Tensor  # [batch]: of the first code
    shown: Tensor  # [batch, rows, columns]: see `DemoExample`
    answers: Tensor  # [batch, rows, columns]
    conditional: Tensor  # [batch]
    hints: dict[int, Tensor]  # by example, [rows, columns, hints]


class FlashExamples(Examples):
    def __init__(self, codes: Codes, random: Random) -> None:
        super().__init__(codes, random, flashar.U0_FLASH)
        self._first_rows: dict[tuple[object, ...], int] = {}
        self._placements: dict[tuple[object, ...], Shape] = {}

    def scene_for(self, drawing: Drawing, size: Size) -> Scene:
        """Takes only placements that are decided by a single code.

        The codes of a diagonal are sampled independently. If a shape could begin at two of them,
        or if its size were still open at two, the model would draw halves of different shapes.
        """
        shapes = []
        for index in range(len(drawing.things)):
            role = size, drawing.relation, index
            for _ in range(40):  # a small picture may have no such placement
                shape = lay_out(drawing.things, drawing.relation, size, self.random)[index]
                if self._is_decided_by_one_code(shape, size, role):
                    break
            shapes.append(shape)
        return tuple(shapes)

    def _is_decided_by_one_code(self, shape: Shape, size: Size, role: tuple[object, ...]) -> bool:
        """Of placements that would compete, the first one drawn is kept."""
        shape = replace(shape, colour=COLOURS[0])
        codes = self.codes.encode((shape,), size)
        rows, columns = np.nonzero(codes)
        diagonal = int((rows + columns).min())
        first, *others = rows[rows + columns == diagonal].tolist()
        start = *role, shape.kind, diagonal
        if others or self._first_rows.setdefault(start, first) != first:
            return False
        return self._placements.setdefault((*start, codes[first, diagonal - first]), shape) == shape

    def batch(self, examples: list[DemoExample], size: Size) -> GridBatch:
        vocabulary, grid = self.vocabulary, (size[1] // CELL, size[0] // CELL)
        answers = torch.tensor([one.answer for one in examples])
        is_code = answers[0] >= vocabulary.first_code
        header = examples[0].answer[: examples[0].answer.index(vocabulary.header_end) + 1]
        prefixes = [torch.tensor(one.prompt + header) for one in examples]
        lengths = torch.tensor([len(prefix) for prefix in prefixes])
        # The unconditional branch takes the conditional one's positions, after a prompt's length.
        gaps = [0 if one.conditional else self.random.randint(2, 8) for one in examples]
        return GridBatch(
            pad_sequence(prefixes, batch_first=True, padding_value=vocabulary.padding),
            lengths,
            lengths + torch.tensor(gaps),
            torch.tensor([one.shown for one in examples])[:, is_code].unflatten(1, grid),
            answers[:, is_code].unflatten(1, grid),
            torch.tensor([one.conditional for one in examples]),
            {
                index: torch.tensor(one.hints)[is_code].unflatten(0, grid)
                for index, one in enumerate(examples)
                if one.hints
            },
        )
