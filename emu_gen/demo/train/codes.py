"""The demo's codes. Code 0 is white; every other is a colour and one patch of one kind of shape.

They are designed, not learnt, so the language model and the VQ network train apart from each
other, and an edit changes each code on its own.
"""

from collections.abc import Iterable
from itertools import product
from random import Random

import numpy as np
from einops import rearrange

from emu_gen.demo.scenes import (
    CELL,
    COLOURS,
    KINDS,
    LATTICE,
    SIDE,
    SIZES,
    Scene,
    Shape,
    Size,
    coverage,
    scatter,
)

PATCHES = {"circle": 150, "square": 57, "triangle": 100}  # with white, 1,536 codes


class Codes:
    def __init__(self) -> None:
        random = Random(0)
        tables = [_choose_patches(kind, random) for kind in KINDS]
        self.patches = np.concatenate(tables)  # [patches, CELL * CELL], coverage from 0 to 1
        self.kinds = np.repeat(np.arange(len(KINDS)), [len(table) for table in tables])
        self.size = 1 + len(COLOURS) * len(self.patches)
        # The colour and the patch of each code but white.
        self.colour_of, self.patch_of = np.divmod(np.arange(self.size - 1), len(self.patches))

    def encode(self, scene: Scene, size: Size) -> np.ndarray:
        """[rows, columns] codes. A cell that two shapes share goes to the one that covers more."""
        codes = np.zeros(size[0] * size[1] // CELL**2, dtype=np.int64)
        covered = np.zeros(len(codes))
        for shape in scene:
            cells = cut(shape, size)
            area = cells.sum(1)
            (mine,) = np.nonzero(area > covered)
            (options,) = np.nonzero(self.kinds == KINDS.index(shape.kind))
            distances = _distances(cells[mine], self.patches[options])
            first = 1 + COLOURS.index(shape.colour) * len(self.patches)
            closer_to_white = (cells[mine] ** 2).sum(1) < distances.min(1)
            codes[mine] = np.where(closer_to_white, 0, first + options[distances.argmin(1)])
            covered[mine] = area[mine]
        return codes.reshape(size[1] // CELL, size[0] // CELL)


def cut(shape: Shape, size: Size) -> np.ndarray:
    """[cells, CELL * CELL]: the shape's coverage of each cell of a picture."""
    plane = np.zeros(size[::-1], dtype=np.float32)
    box = plane[shape.top : shape.top + shape.height, shape.left : shape.left + shape.width]
    box[:] = np.asarray(coverage(shape), dtype=np.float32) / 255
    return rearrange(plane, "(rows y) (columns x) -> (rows columns) (y x)", y=CELL, x=CELL)


def _choose_patches(kind: str, random: Random) -> np.ndarray:
    """Every patch of the lattice's shapes, then k-means centres for shapes that lie elsewhere."""

    def patches_of(shapes: Iterable[Shape]) -> np.ndarray:
        cells = np.concatenate([cut(shape, (SIDE, SIDE)) for shape in shapes])
        return cells[cells.sum(1) >= 2]

    places = product(SIZES, (0, LATTICE), (0, LATTICE))
    exact = patches_of(Shape("red", kind, x, y, side, side) for side, x, y in places)
    table = exact[~np.tril(_distances(exact, exact) < 0.5, -1).any(1)]
    fixed = len(table)

    free = patches_of(scatter([("red", kind)] * 2, (SIDE, SIDE), random)[0] for _ in range(400))
    error = np.minimum(_distances(free, table).min(1), (free**2).sum(1))
    while len(table) < PATCHES[kind]:
        chosen = random.choices(range(len(free)), (error**2).tolist())
        table = np.concatenate([table, free[chosen]])
        error = np.minimum(error, _distances(free, free[chosen])[:, 0])
    for _ in range(8):
        nearest = _distances(free, table).argmin(1)
        for index in np.unique(nearest[nearest >= fixed]):
            table[index] = free[nearest == index].mean(0)
    return table


def _distances(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    return (ones**2).sum(1)[:, None] - 2 * ones @ others.T + (others**2).sum(1)
