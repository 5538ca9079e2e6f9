"""The demo's world: one or two coloured shapes on white, and how they are laid out and drawn."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from PIL import Image, ImageDraw

KINDS = ("circle", "square", "triangle")
HUES = {"red": 0, "green": 125, "blue": 225, "yellow": 55, "purple": 285}  # degrees
COLOURS = tuple(HUES)
BRIGHTNESS = {"red": 0.9, "green": 0.72, "blue": 0.9, "yellow": 0.96, "purple": 0.78}
RELATIONS = ("left of", "right of", "above", "below")

CELL = 16  # pixels a side of one code
SIDE = 128  # pixels a side of the usual picture
LATTICE = 8  # the demo's own shapes start at multiples of this, so their patches are few
SIZES = (40, 48, 56)

Size = tuple[int, int]  # width, height in pixels
RGB = tuple[int, ...]


@dataclass(frozen=True)
class Shape:
    colour: str
    kind: str
    left: int
    top: int
    width: int
    height: int

    @property
    def centre(self) -> tuple[float, float]:
        return self.left + self.width / 2, self.top + self.height / 2


Scene = tuple[Shape, ...]


def paint(colour: str, random: Random | None = None) -> RGB:
    """The demo's own shade, or with `random` one that a user might pick for the same name."""
    hue, saturation, value = float(HUES[colour]), 0.92, BRIGHTNESS[colour]
    if random:
        hue += random.uniform(-17, 17)
        saturation = random.uniform(0.65, 1)
        value = random.uniform(0.75 if colour == "yellow" else 0.48, 1)
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb(hue / 360 % 1, saturation, value))


def coverage(shape: Shape, smoothing: int = 4) -> Image.Image:
    """How much of each pixel of its box the shape covers. A smoothing of 1 gives hard edges."""
    mask = Image.new("L", (shape.width * smoothing, shape.height * smoothing))
    right, bottom = mask.width - 1, mask.height - 1
    pen = ImageDraw.Draw(mask)
    if shape.kind == "circle":
        pen.ellipse((0, 0, right, bottom), fill=255)
    elif shape.kind == "square":
        pen.rectangle((0, 0, right, bottom), fill=255)
    else:
        pen.polygon([(right / 2, 0), (right, bottom), (0, bottom)], fill=255)
    return mask.reduce(smoothing)


def render(scene: Scene, size: Size = (SIDE, SIDE), random: Random | None = None) -> Image.Image:
    """With `random`, the shades and edges vary as they do between users' drawings."""
    picture = Image.new("RGB", size, "white")
    for shape in scene:
        mask = coverage(shape, random.choice((1, 4)) if random else 4)
        picture.paste(paint(shape.colour, random), (shape.left, shape.top), mask)
    return picture


def lay_out(things: Sequence[tuple[str, str]], relation: str, size: Size, random: Random) -> Scene:
    """Places (colour, kind) pairs on the lattice. Each of two gets one half of the picture."""

    def start(low: int, high: int, extent: int) -> int:
        return random.choice(range(low, max(low, high - extent) + 1, LATTICE))

    if len(things) == 1:
        extent = random.choice(SIZES)
        # The middle of three draws: a shape near the centre looks better than one in a corner.
        left, top = (
            sorted(start(LATTICE, side - LATTICE, extent) for _ in range(3))[1] for side in size
        )
        return (Shape(*things[0], left, top, extent, extent),)

    sideways = relation not in ("above", "below")
    length, breadth = size if sideways else size[::-1]
    middle = length // (2 * CELL) * CELL
    margin = LATTICE if middle > SIZES[0] + LATTICE else 0
    halves = [(margin, middle - LATTICE), (middle + LATTICE, length - margin)]
    if relation in ("right of", "below"):
        halves.reverse()
    shapes = []
    for thing, (low, high) in zip(things, halves, strict=True):
        extent = random.choice([extent for extent in SIZES[:2] if extent <= high - low])
        along = start(low, high, extent)
        across = start(breadth // 2 - 40, breadth // 2 + 40, extent)
        left, top = (along, across) if sideways else (across, along)
        shapes.append(Shape(*thing, left, top, extent, extent))
    return tuple(shapes)


def scatter(things: Sequence[tuple[str, str]], size: Size, random: Random) -> Scene:
    """Places (colour, kind) pairs as a user might: anywhere, at any size, a little apart."""
    largest = min(100 if len(things) == 1 else 64, min(size) - 8)

    def place(colour: str, kind: str) -> Shape:
        width = random.randint(32, largest)
        height = round(width * random.uniform(0.84, 1.04)) if kind == "triangle" else width
        left = random.randint(2, size[0] - width - 2)
        top = random.randint(2, size[1] - height - 2)
        return Shape(colour, kind, left, top, width, height)

    while True:
        scene = tuple(place(*thing) for thing in things)
        if len(scene) == 1 or _gap(*scene) >= 8:
            return scene


def _gap(one: Shape, other: Shape) -> float:
    (x, y), (other_x, other_y) = one.centre, other.centre
    return max(
        abs(x - other_x) - (one.width + other.width) / 2,
        abs(y - other_y) - (one.height + other.height) / 2,
    )


def relation_of(one: tuple[float, float], other: tuple[float, float]) -> str:
    """Where one centre lies from another, along the axis on which they are further apart."""
    across, down = one[0] - other[0], one[1] - other[1]
    if abs(across) >= abs(down):
        return "left of" if across < 0 else "right of"
    return "above" if down < 0 else "below"
