"""Everything the demo can be asked, and which of it is kept out of training."""

import zlib
from dataclasses import dataclass, replace
from itertools import product
from random import Random

from emu_gen.demo.scenes import COLOURS, KINDS, RELATIONS, Scene, relation_of

THINGS = tuple(product(COLOURS, KINDS))
QUESTION = "what is in the picture"


@dataclass(frozen=True)
class Drawing:
    things: tuple[tuple[str, str], ...]  # (colour, kind)
    relation: str = ""

    def __str__(self) -> str:
        return f" {self.relation} ".join(f"a {colour} {kind}" for colour, kind in self.things)


@dataclass(frozen=True)
class Edit:
    kind: str
    new_colour: str | None  # None removes the shape
    old_colour: str | None = None  # tells two shapes of one kind apart

    def __str__(self) -> str:
        target = f"{self.old_colour} {self.kind}" if self.old_colour else self.kind
        return f"make the {target} {self.new_colour}" if self.new_colour else f"remove the {target}"

    def means(self, colour: str, kind: str) -> bool:
        return kind == self.kind and self.old_colour in (None, colour)

    def apply(self, scene: Scene) -> Scene:
        shapes = []
        for shape in scene:
            if not self.means(shape.colour, shape.kind):
                shapes.append(shape)
            elif self.new_colour:
                shapes.append(replace(shape, colour=self.new_colour))
        return tuple(shapes)

    def subjects(self, count: int, random: Random) -> list[tuple[str, str]]:
        """`count` (colour, kind) pairs for a reference, of which this edit changes just one."""
        colour = self.old_colour or random.choice([c for c in COLOURS if c != self.new_colour])
        others = [thing for thing in THINGS if not self.means(*thing)]
        return [(colour, self.kind), *random.sample(others, count - 1)]


SINGLES = tuple(Drawing((thing,)) for thing in THINGS)
PAIRS = tuple(
    Drawing((one, other), relation)
    for one, other, relation in product(THINGS, THINGS, (*RELATIONS, "and"))
)
EDITS = tuple(
    Edit(kind, new, old)
    for kind, new, old in product(KINDS, (*COLOURS, None), (None, *COLOURS))
    if old is None or old != new
)
WORDS = tuple(
    dict.fromkeys(
        ["a", *COLOURS, *KINDS, *" ".join([*RELATIONS, "and make the remove", QUESTION]).split()]
    )
)


def is_held_out(prompt: Drawing | Edit) -> bool:
    """About one prompt in eight, chosen by its text. Those of three words are all trained on."""
    text = str(prompt)
    return len(text.split()) > 3 and zlib.crc32(text.encode()) % 8 == 0


def describe(scene: Scene) -> Drawing:
    """The left or upper shape comes first."""
    things = tuple((shape.colour, shape.kind) for shape in scene)
    if len(scene) == 1:
        return Drawing(things)
    relation = relation_of(scene[0].centre, scene[1].centre)
    return Drawing(things, relation) if relation in ("left of", "above") else describe(scene[::-1])
