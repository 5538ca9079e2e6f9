"""Scores a loaded demo model from its pixels, on prompts that were kept out of training."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from random import Random
from typing import TYPE_CHECKING

from PIL import Image

from emu_gen.demo import judge, prompts
from emu_gen.demo.scenes import SIDE, render, scatter
from emu_gen.errors import InputError
from emu_gen.request import Request

if TYPE_CHECKING:
    from emu_gen.pipeline import Pipeline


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
