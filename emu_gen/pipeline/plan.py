"""A request made concrete for one checkpoint. This needs no weights, so faults show early."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.engine.sampling import Sampling
from emu_gen.engine.spec import JobSpec
from emu_gen.errors import InputError
from emu_gen.pipeline import references
from emu_gen.pipeline.references import Unencoded
from emu_gen.request import Request
from emu_gen.sizes import MAX_SIDE, Grid, check_sides, grid_for_aspect, grid_for_size
from emu_gen.stream.parser import ImageSegment
from emu_gen.stream.prompt import build_prompt
from emu_gen.stream.rules import Rules
from emu_gen.stream.writer import write
from emu_gen.tasks import GENERAL_MODEL, SINGLE_IMAGE, TASKS


@dataclass(frozen=True)
class Plan:
    request: Request  # with the seed and the defaults
    references: list[ImageSegment | Unencoded]
    rules: Rules
    notes: list[str]
    checkpoint: Checkpoint

    def spec(self, images: Sequence[ImageSegment]) -> JobSpec:
        """`images` are the references, encoded."""
        checkpoint, o = self.checkpoint, self.request.options()
        texts = [o["prompt"], o.get("negative_prompt", "")]
        if checkpoint.settings.words:
            texts = [" ".join(_words(text)) for text in texts]
        stream = write(images, checkpoint.vocabulary)
        tokenizer, vocabulary = checkpoint.tokenizer, checkpoint.vocabulary
        return JobSpec(
            build_prompt(tokenizer, vocabulary, o["task"], texts[0], stream, texts[1]),
            self.rules,
            o["seed"],
            o.get("guidance", 1.0),
            Sampling(o["top_k"], o["top_p"], o["temperature"]),
            Sampling(o["text_top_k"], o["text_top_p"], o["text_temperature"]),
            None if o["window"] == "auto" else o["window"],
            images[0] if images else None,
        )

    def blank_spec(self) -> JobSpec:
        """As long as the real one, for sizing it before the references are encoded."""
        return self.spec([ImageSegment(r.grid, (0,) * r.grid.codes) for r in self.references])


def make_plan(request: Request, checkpoint: Checkpoint, vq: str | None = None) -> Plan:
    """`vq` is the VQ network's fingerprint, once it is loaded."""
    resolved, stride = _with_defaults(request, checkpoint), checkpoint.vq_config.stride
    assert resolved.area is not None
    prepared = [
        references.prepare(one, resolved.area, stride, vq, keep_grid=request.area is None)
        for one in request.images
    ]
    notes = _remarks(resolved, checkpoint)
    grid = None if request.task == "ask" else _output_grid(resolved, prepared, stride, notes)
    if request.size and request.area and not request.images:
        notes.append("The size is given and there is no reference, so the area has no effect.")
    rules = Rules(
        grid,
        needs_image=request.task in SINGLE_IMAGE,
        max_images=0 if request.task == "ask" else resolved.max_images,
        max_text_tokens=resolved.max_text_tokens,
        size_digits=checkpoint.settings.size_digits,
    )
    plan = Plan(resolved, prepared, rules, notes, checkpoint)
    _check_length(plan.blank_spec(), checkpoint.config.max_positions)
    return plan


def _with_defaults(request: Request, checkpoint: Checkpoint) -> Request:
    task, settings = request.task, checkpoint.settings
    defaults: dict[str, Any] = {"window": "auto"} | TASKS[task]
    if checkpoint.name == GENERAL_MODEL and task in SINGLE_IMAGE:
        defaults["guidance"] = 2.0
    defaults |= {**settings.defaults, **settings.tasks.get(task, {})}
    unwanted = set(request.options())
    if request.images or request.size or request.aspect:
        unwanted |= {"size", "aspect"}
    elif "size" in defaults:
        unwanted.add("aspect")
    if task == "ask":
        unwanted |= set(Request.IMAGE_ONLY)
    elif task in SINGLE_IMAGE:
        unwanted.add("max_images")
    filled = {name: value for name, value in defaults.items() if name not in unwanted}
    if task in SINGLE_IMAGE:
        filled["max_images"] = 1
    return replace(request.seeded(), **filled)


def _output_grid(
    request: Request, prepared: list[ImageSegment | Unencoded], stride: int, notes: list[str]
) -> Grid | None:
    if request.size is not None:
        grid = check_sides("size", grid_for_size(*request.size, stride), stride)
        if grid.pixels(stride) != request.size:
            asked = "{}×{}".format(*request.size)
            notes.append(f"{asked} is rounded to {_size(grid, stride)}, multiples of {stride}.")
        return grid
    if request.aspect == "auto":
        return None
    if isinstance(request.aspect, float) and request.area is not None:
        grid = grid_for_aspect(request.aspect, request.area, stride)
        return check_sides("area" if min(grid) > MAX_SIDE // 4 else "aspect", grid, stride)
    grid = prepared[0].grid
    notes.append(
        f"The first reference sets the shape: {_size(grid, stride)}, "
        "unless --size or --aspect chooses another."
    )
    return grid


def _size(grid: Grid, stride: int) -> str:
    return "{}×{}".format(*grid.pixels(stride))


def _check_length(spec: JobSpec, positions: int) -> None:
    prompt, output = max(map(len, spec.prompts)), spec.rules.fewest_tokens
    if prompt + output > positions:
        raise InputError(
            f"the prompt ({prompt:,} tokens) and the output ({output:,}) exceed the model's limit "
            f"of {positions:,} positions. Use a smaller --size or --area, a shorter prompt or "
            "fewer references."
        )


def _words(text: str) -> list[str]:
    """A model that knows only a list of words saw them in lower case, with no punctuation."""
    return [word for part in text.lower().split() if (word := re.sub(r"[.,;!?]+$", "", part))]


def _remarks(request: Request, checkpoint: Checkpoint) -> list[str]:
    notes = []
    if known := checkpoint.settings.words:
        given = _words(f"{request.prompt} {request.negative_prompt or ''}")
        if unknown := [word for word in dict.fromkeys(given) if word not in known]:
            notes.append(
                f"The model {checkpoint.name} does not know {' '.join(unknown[:12])}, so the "
                f"result will not follow the prompt. It knows only: {', '.join(known)}."
            )
    if request.negative_prompt and request.guidance == 1:
        notes.append("At guidance 1 the negative prompt has no effect.")
    return notes
