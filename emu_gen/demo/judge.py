"""Decides from a picture's pixels alone whether it shows what was asked for."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from emu_gen.demo.prompts import Drawing
from emu_gen.demo.scenes import HUES, KINDS, Scene, Shape, coverage, relation_of

INK = 140  # a pixel whose darkest channel is below this belongs to a region
WHITE = 235  # and away from the regions no channel may be below this
STRAY = 0.002  # the share of the picture that specks and stains may cover
HUE_TOLERANCE = 20  # degrees
PURITY = 0.95  # the share of a region that must be saturated and of its colour
OVERLAP = 0.88  # with the ideal shape in the region's box; a circle and a square have 0.79
DRIFT = 0.04  # how far an edit may move a shape's edge, as a share of the picture's width


def is_drawn(picture: Image.Image, drawing: Drawing) -> bool:
    """The shapes named and nothing else, each a quarter of the picture wide, in their relation."""
    seen = read(picture)
    if seen is None or any(4 * shape.width < picture.width for shape in seen):
        return False
    return any(
        tuple((shape.colour, shape.kind) for shape in order) == drawing.things
        and (
            drawing.relation in ("", "and")
            or relation_of(order[0].centre, order[1].centre) == drawing.relation
        )
        for order in _orders(seen, len(drawing.things))
    )


def shows(picture: Image.Image, scene: Scene) -> bool:
    """The scene's shapes and nothing else, each where the scene has it."""

    def same(one: Shape, other: Shape) -> bool:
        moved = max(abs(a - b) for a, b in zip(_edges(one), _edges(other), strict=True))
        named_alike = (one.colour, one.kind) == (other.colour, other.kind)
        return named_alike and moved <= DRIFT * picture.width

    seen = read(picture)
    return seen is not None and any(
        all(map(same, order, scene)) for order in _orders(seen, len(scene))
    )


def read(picture: Image.Image) -> Scene | None:
    """The shapes in a picture, or None if it holds anything besides clean shapes on white."""
    picture = picture.convert("RGB")
    darkest = np.asarray(picture).min(2)
    hsv = np.asarray(picture.convert("HSV")) * [360 / 255, 1 / 255, 1 / 255]
    allowance = STRAY * darkest.size
    shapes, taken = [], np.zeros(darkest.shape, dtype=bool)
    if (darkest < INK).mean() > 0.9:
        return None
    for region in _regions(darkest < INK):
        if region.sum() > allowance:
            if (shape := _name(region, hsv[region])) is None:
                return None
            shapes.append(shape)
            taken |= region
    with_rims = np.asarray(_mask(taken).filter(ImageFilter.MaxFilter(5))) > 0
    return tuple(shapes) if (darkest[~with_rims] < WHITE).sum() <= allowance else None


def _regions(ink: np.ndarray) -> Iterator[np.ndarray]:
    while ink.any():
        mask = _mask(ink)
        top, left = divmod(int(ink.argmax()), ink.shape[1])
        ImageDraw.floodfill(mask, (left, top), 1)
        region = np.asarray(mask) == 1
        ink = ink & ~region
        yield region


def _name(region: np.ndarray, hsv: np.ndarray) -> Shape | None:
    """`region` is a [height, width] mask and `hsv` its [pixels, 3] colours."""
    vivid = (hsv[:, 1] > 0.4) & (hsv[:, 2] > 0.4)
    shares = {
        colour: (vivid & (abs((hsv[:, 0] - hue + 180) % 360 - 180) <= HUE_TOLERANCE)).mean()
        for colour, hue in HUES.items()
    }
    colour = max(shares, key=shares.__getitem__)

    ys, xs = np.nonzero(region)
    left, top = int(xs.min()), int(ys.min())
    box = region[top : ys.max() + 1, left : xs.max() + 1]
    shape = Shape(colour, "", left, top, box.shape[1], box.shape[0])
    overlaps = {}
    for kind in KINDS:
        ideal = np.asarray(coverage(replace(shape, kind=kind))) > 127
        overlaps[kind] = (ideal & box).sum() / (ideal | box).sum()
    kind = max(overlaps, key=overlaps.__getitem__)

    stretch = max(box.shape) / min(box.shape)
    regular = overlaps[kind] >= OVERLAP and stretch <= (1.3 if kind == "triangle" else 1.15)
    return replace(shape, kind=kind) if regular and shares[colour] >= PURITY else None


def _mask(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels.astype(np.uint8) * 255).copy()  # the copy can be written to


def _orders(seen: Scene, count: int) -> Iterator[Scene]:
    return permutations(seen) if len(seen) == count else iter(())


def _edges(shape: Shape) -> tuple[int, int, int, int]:
    return shape.left, shape.top, shape.left + shape.width, shape.top + shape.height
