"""Scores a loaded demo model from its pixels, on prompts that were kept out of training."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from random import Random
from typing import TYPE_CHECKING

from PIL import Image

from emu_gen.demo import judge, prompts
from emu_gen.demo.scenes import SIDE, Scene, Shape, render, scatter
from emu_gen.errors import InputError
from emu_gen.request import Request

if TYPE_CHECKING:
    from emu_gen.pipeline import Pipeline


PHOTOGRAPH = 4000, 3000


@dataclass(frozen=True)
class Trial:
    request: Request
    is_right: Callable[[Image.Image], bool]


def evaluate(pipeline: "Pipeline", count: int = 100) -> dict[str, float]:
    """The share that is right of `count` drawings, of as many edits, and of as many masked edits.

    The prompts, references and seeds are fixed, so two pipelines meet the same trials.
    """
    if count < 1:
        raise InputError(f"a score needs at least one trial, not {count}")
    scores = {}
    for name, make in {"draw": drawing_trials, "edit": editing_trials, "mask": mask_trials}.items():
        trials = make(count)
        results = pipeline.generate_all(trial.request for trial in trials)
        verdicts = [t.is_right(r.images[0]) for t, r in zip(trials, results, strict=True)]
        scores[name] = sum(verdicts) / count
    return scores


def evaluate_small_masks(pipeline: "Pipeline", count: int = 100) -> float:
    """The share that is right of `count` edits of a small part of 12 megapixels.

    It is apart from `evaluate`, and runs one edit at a time, because the pictures are so large.
    """
    trials = small_mask_trials(count)
    return sum(t.is_right(pipeline.generate(t.request).images[0]) for t in trials) / count


def drawing_trials(count: int) -> list[Trial]:
    """Each asks for two shapes in a relation."""
    drawings = [d for d in prompts.PAIRS if prompts.is_held_out(d) and d.relation != "and"]
    Random("drawings").shuffle(drawings)
    return [
        Trial(Request(str(drawing), seed=seed), partial(judge.is_drawn, drawing=drawing))
        for seed, drawing in enumerate(islice(cycle(drawings), count))
    ]


def editing_trials(count: int) -> list[Trial]:
    """Each changes one of two shapes, which have any place, size and shade."""
    random = Random("edits")
    trials = []
    for seed, edit in enumerate(islice(cycle(filter(prompts.is_held_out, prompts.EDITS)), count)):
        scene = scatter(edit.subjects(2, random), (SIDE, SIDE), random)
        request = Request(str(edit), images=(render(scene, random=random),), seed=seed)
        trials.append(Trial(request, partial(judge.shows, scene=edit.apply(scene))))
    return trials


def practice_edits(count: int) -> list[Request]:
    """Edits to learn from, with none of the prompts or the scenes that the demo is scored on."""
    random, requests = Random("practice"), []
    edits = [edit for edit in prompts.EDITS if not prompts.is_held_out(edit)]
    for edit in random.choices(edits, k=count):
        scene = scatter(edit.subjects(random.choice((1, 2, 2)), random), (SIDE, SIDE), random)
        requests.append(Request(str(edit), images=(render(scene, random=random),)))
    return requests


def mask_trials(count: int) -> list[Trial]:
    """Each recolours one of two shapes, under a mask that is that shape's box and a thin margin."""
    random = Random("masked edits")
    edits = [edit for edit in prompts.EDITS if edit.new_colour and prompts.is_held_out(edit)]
    trials = []
    for seed, edit in enumerate(islice(cycle(edits), count)):
        scene = scatter(edit.subjects(2, random), (SIDE, SIDE), random)
        mask, shape = Image.new("1", (SIDE, SIDE)), scene[0]
        right, bottom = shape.left + shape.width, shape.top + shape.height
        mask.paste(1, (shape.left - 2, shape.top - 2, right + 2, bottom + 2))
        request = Request(str(edit), images=(render(scene, random=random),), mask=mask, seed=seed)
        trials.append(Trial(request, partial(judge.shows, scene=edit.apply(scene))))
    return trials


def small_mask_trials(count: int) -> Iterator[Trial]:
    """Each recolours a shape of 200 to 400 pixels, anywhere in a large picture. The mask leaves a
    margin of 10% to 30% of the shape on each side."""
    random = Random("small masks")
    edits = [edit for edit in prompts.EDITS if edit.new_colour and prompts.is_held_out(edit)]
    for seed, edit in enumerate(islice(cycle(edits), count)):
        side = random.randint(200, 400)
        left, top = (random.randint(0, extent - side) for extent in PHOTOGRAPH)
        shape = Shape(*edit.subjects(1, random)[0], left, top, side, side)
        a, b, c, d = (round(side * random.uniform(0.1, 0.3)) for _ in range(4))
        mask = Image.new("1", PHOTOGRAPH)
        mask.paste(1, (left - a, top - b, left + side + c, top + side + d))
        source = render((shape,), PHOTOGRAPH, random)
        request = Request(str(edit), images=(source,), mask=mask, seed=seed)
        yield Trial(request, partial(_shows_nearby, scene=edit.apply((shape,))))


def _shows_nearby(picture: Image.Image, scene: Scene) -> bool:
    """Judges the square around the scene's one shape, which holds the mask, at the demo's size."""
    [shape], side = scene, 2 * scene[0].width
    left, top = (
        max(0, min(round(middle - side / 2), extent - side))
        for middle, extent in zip(shape.centre, picture.size, strict=True)
    )
    box = left, top, left + side, top + side
    part = picture.resize((SIDE, SIDE), Image.Resampling.BOX, box)
    x, y = (round(offset * SIDE / side) for offset in (shape.left - left, shape.top - top))
    return judge.shows(part, (replace(shape, left=x, top=y, width=SIDE // 2, height=SIDE // 2),))
