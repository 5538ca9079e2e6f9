"""Picture sizes in pixels, and the grids of codes that they give."""

import math
from typing import NamedTuple

from emu_gen.errors import OptionError

MAX_SIDE = 256  # codes
PRESET_AREA = 1024 * 1024
PRESET_STRIDE = 16


class Grid(NamedTuple):
    rows: int
    columns: int

    @property
    def codes(self) -> int:
        return self.rows * self.columns

    @property
    def tokens(self) -> int:
        """The length of the image in a stream: start, header, header end, rows and end."""
        return len(str(self)) + 2 + self.rows * (self.columns + 1)

    def pixels(self, stride: int) -> tuple[int, int]:
        """Width first, as people write sizes. The stream has the height first."""
        return self.columns * stride, self.rows * stride

    def __str__(self) -> str:
        return f"{self.rows}*{self.columns}"


# The grids that BAAI offers by name, by width:height. They differ a little from the formula's.
PRESETS = {
    (1, 1): Grid(64, 64),
    (4, 3): Grid(55, 73),
    (3, 4): Grid(73, 55),
    (3, 2): Grid(52, 78),
    (2, 3): Grid(78, 52),
    (16, 9): Grid(47, 85),
    (9, 16): Grid(85, 47),
    (21, 9): Grid(41, 97),
}


def check_sides(option: str, grid: Grid, stride: int) -> Grid:
    """`option` is the one to blame. Call it before making any pixels of this size."""
    if max(grid) > MAX_SIDE:
        width, height = grid.pixels(stride)
        raise OptionError(
            option,
            f"this gives {width}×{height}, and the limit is {MAX_SIDE} tokens a side "
            f"({MAX_SIDE * stride} pixels)",
        )
    return grid


def grid_for_size(width: int, height: int, stride: int) -> Grid:
    """Rounds half up, and never below one code."""
    return Grid(*(max(1, (side + stride // 2) // stride) for side in (height, width)))


def grid_for_ratio(ratio: float, area: int, stride: int) -> Grid:
    """`ratio` is width / height. The truncations are BAAI's, and decide some grids."""
    height = int(math.sqrt(area / ratio))
    return grid_for_size(int(max(height, 1) * ratio), height, stride)


def grid_for_reference(width: int, height: int, area: int, stride: int) -> Grid:
    """A strip too long for `area` is scaled down, so that it keeps its shape within the limit."""
    grid = grid_for_ratio(width / height, area, stride)
    if max(grid) <= MAX_SIDE or area > (MAX_SIDE * stride) ** 2:
        return grid
    scale = MAX_SIDE * stride / max(width, height)
    return grid_for_size(round(width * scale), round(height * scale), stride)


def grid_for_aspect(ratio: float, area: int, stride: int) -> Grid:
    if (area, stride) == (PRESET_AREA, PRESET_STRIDE):
        for (width, height), grid in PRESETS.items():
            if math.isclose(ratio, width / height, rel_tol=0.003):  # so that 1.78 is 16:9
                return grid
    return grid_for_ratio(ratio, area, stride)
