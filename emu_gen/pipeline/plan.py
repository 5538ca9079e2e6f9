"""A request made concrete for one checkpoint. This needs no weights, so faults show early."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from PIL.Image import Image

from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.checkpoint.settings import ANY_WORD
from emu_gen.engine.sampling import Sampling
from emu_gen.engine.spec import JobSpec, Lengths, count_branches
from emu_gen.errors import OptionError, TooLongError
from emu_gen.families.catalog import check_task
from emu_gen.media.pictures import ignore
from emu_gen.messages import Message, Option, Part
from emu_gen.pipeline import references
from emu_gen.pipeline.canvas import Canvas
from emu_gen.pipeline.references import Origin, Unencoded
from emu_gen.request import Encoded, Request
from emu_gen.sizes import MAX_SIDE, Grid, check_sides, grid_for_aspect, grid_for_size
from emu_gen.stream.parser import ImageSegment
from emu_gen.stream.prompt import Prompt
from emu_gen.stream.rules import Rules
from emu_gen.stream.writer import write
from emu_gen.tasks import SINGLE_IMAGE

_LONGEST_USUAL_SIDE = 2048  # pixels
_ROOM_FOR_TEXT = 64  # positions that shrinking leaves free, since text may come before the image


@dataclass(frozen=True)
class Plan:
    request: Request  # with the seed and the defaults
    references: list[ImageSegment | Unencoded]
    rules: Rules
    notes: list[str]
    checkpoint: Checkpoint
    prompt: Prompt  # still without the references
    canvas: Canvas | None = None
    origins: tuple[Origin, ...] = ()  # one a reference
    # False if the references have other grids than a request that named the default area would
    # give them, because they carry their own codes or were shrunk to fit.
    area_replays: bool = True

    @property
    def guidance(self) -> float:
        return 1.0 if self.request.guidance is None else self.request.guidance

    @property
    def window(self) -> int | None:
        """None chooses pass by pass."""
        return self.request.window if isinstance(self.request.window, int) else None

    @property
    def lengths(self) -> Lengths:
        images = sum(reference.grid.tokens for reference in self.references)
        both = len(self.prompt.conditional) + images, len(self.prompt.unconditional) + images
        return Lengths(both[: count_branches(self.guidance, self.rules)], self.rules)

    def with_seed(self, seed: int | None) -> "Plan":
        """The plan of the same request with another seed. None draws one."""
        return replace(self, request=replace(self.request, seed=seed).seeded(), notes=[*self.notes])

    def spec(self, images: Sequence[ImageSegment]) -> JobSpec:
        """`images` are the references, encoded."""
        o = self.request.options()
        fixed = self.canvas.fixed_codes(images[0]) if self.canvas else ()
        return JobSpec(
            self.prompt.with_images(write(images, self.checkpoint.vocabulary)),
            replace(self.rules, fixed_codes=fixed),
            o["seed"],
            self.guidance,
            Sampling(o["top_k"], o["top_p"], o["temperature"]),
            Sampling(o["text_top_k"], o["text_top_p"], o["text_temperature"]),
            self.window,
            images[0] if images else None,
            logprobs=bool(self.request.logprobs),
        )


def make_plan(
    request: Request, checkpoint: Checkpoint, vq: str | None = None, max_pixels: int | None = None
) -> Plan:
    """`vq` is the VQ network's fingerprint, once it is loaded. `read_inputs` takes `max_pixels`."""
    family, stride = checkpoint.family, checkpoint.vq_config.stride
    check_task(checkpoint.name, family, request.task)
    resolved = _with_defaults(request, checkpoint)
    assert resolved.area is not None
    read, canvas, said = references.read_inputs(request, max_pixels)
    notes: list[str] = [*said]
    pictures, area = [one.picture for one in read], resolved.area
    prepared = [
        references.prepare(one, area, stride, vq, request.area is None, notes.append)
        for one in pictures
    ]
    notes += _remarks(resolved, checkpoint)
    grid: Grid | None = None
    if canvas is not None:
        grid = prepared[0].grid
        notes += _canvas_remarks(request, canvas, grid.pixels(stride))
    elif request.task != "ask":
        grid = _output_grid(resolved, prepared, stride, notes)
    if family.diagonal and grid is None:
        raise OptionError("aspect", f"{checkpoint.name} cannot choose a shape. Give one, like 4:3.")
    notes += _family_remarks(request, checkpoint, grid)
    if request.size and request.area and not request.images:
        notes.append("The size is given and there is no reference, so the area has no effect.")
    elif request.area and request.area <= _LONGEST_USUAL_SIDE:
        tiny = f" counts all the pixels, so {area} is tiny. Did you mean {area}x{area}?"
        notes.append(Message(Option("area"), tiny))
    rules = Rules(
        grid,
        needs_image=request.task in SINGLE_IMAGE,
        max_images=0 if request.task == "ask" else resolved.max_images,
        max_text_tokens=0 if family.diagonal else resolved.max_text_tokens,
        size_digits=checkpoint.settings.size_digits,
    )
    prompt = prompt_for(resolved, checkpoint)
    origins = tuple(one.origin for one in read)
    plan = Plan(resolved, prepared, rules, notes, checkpoint, prompt, canvas, origins)
    if request.area is None:
        plan = _shrink_to_fit(plan, pictures, vq)
        usual = [references.usual_grid(one, area, stride) for one in pictures]
        plan = replace(plan, area_replays=usual == [one.grid for one in plan.references])
    _check_length(plan.lengths, checkpoint.config.max_positions)
    return plan


def _shrink_to_fit(plan: Plan, pictures: Sequence[Image | Encoded], vq: str | None) -> Plan:
    """Shrinks the references after the first, if the model has too few positions for them.

    The steps are coarse, so that a slightly different prompt gives the same grids.
    """
    positions, stride = plan.checkpoint.config.max_positions, plan.checkpoint.vq_config.stride
    excess = max(plan.lengths.prompts) + plan.rules.fewest_tokens - positions
    if excess <= 0:
        return plan
    assert plan.request.area is not None
    for eighths in range(7, 1, -1):
        area, sized = plan.request.area * eighths // 8, [*plan.references]
        for index, picture in enumerate(pictures[1:], 1):
            if references.usual_grid(picture, area, stride).codes < sized[index].grid.codes:
                sized[index] = references.prepare(picture, area, stride, vq, False, ignore)
        shrunk = replace(plan, references=sized)
        if max(plan.lengths.prompts) - max(shrunk.lengths.prompts) >= excess + _ROOM_FOR_TEXT:
            sizes = " and ".join(_size(one.grid, stride) for one in sized[1:])
            note = Message(
                f"The model has {positions:,} positions, so the references after the first are "
                f"shrunk to {sizes}. ",
                *(Option("area"), " sizes them all alike."),
            )
            return replace(shrunk, notes=[*plan.notes, note])
    return plan


def prompt_for(request: Request, checkpoint: Checkpoint) -> Prompt:
    """In the family's template. `Prompt.with_images` adds the references."""
    text, negative = request.prompt, request.negative_prompt or ""
    if checkpoint.settings.words:
        text, negative = " ".join(plain_words(text)), " ".join(plain_words(negative))
    tokenizer, vocabulary = checkpoint.tokenizer, checkpoint.vocabulary
    has_images = bool(request.images)
    return checkpoint.family.prompt(tokenizer, vocabulary, request.task, text, negative, has_images)


def _with_defaults(request: Request, checkpoint: Checkpoint) -> Request:
    """The only place where a request's defaults are filled in."""
    task = request.task
    defaults = {"window": "auto", **checkpoint.defaults(task)}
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
    if request.mask is not None or request.keep_size:
        filled |= {"keep_size": True, "size": None, "aspect": None}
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
        Message(
            f"The first reference sets the shape: {_size(grid, stride)}, unless ",
            *(Option("size"), " or ", Option("aspect"), " chooses another."),
        )
    )
    return grid


def _size(grid: Grid, stride: int) -> str:
    return "{}×{}".format(*grid.pixels(stride))


def _check_length(lengths: Lengths, positions: int) -> None:
    prompt, output = max(lengths.prompts), lengths.rules.fewest_tokens
    if prompt + output > positions:
        raise TooLongError(
            f"the prompt ({prompt:,} tokens) and the output ({output:,}) exceed the model's limit "
            f"of {positions:,} positions. Use a smaller ",
            Option("size"),
            " or ",
            Option("area"),
            ", a shorter prompt or fewer references.",
        )


def plain_words(text: str) -> list[str]:
    """A model that knows only a list of words saw them in lower case, with no punctuation."""
    return [word for part in text.lower().split() if (word := re.sub(r"[.,;!?]+$", "", part))]


def _remarks(request: Request, checkpoint: Checkpoint) -> list[str]:
    notes = []
    if (known := checkpoint.settings.words) and ANY_WORD not in known:
        given = plain_words(f"{request.prompt} {request.negative_prompt or ''}")
        if unknown := [word for word in dict.fromkeys(given) if word not in known]:
            notes.append(
                f"The model {checkpoint.name} does not know {' '.join(unknown[:12])}, so the "
                f"result will not follow the prompt. It knows only: {', '.join(known)}."
            )
    if request.guidance is not None and request.guidance < 1:
        notes.append("A guidance below 1 weakens the prompt, and 0 ignores it. 1 is no guidance.")
    if request.negative_prompt and request.guidance == 1:
        notes.append("At guidance 1 the negative prompt has no effect.")
    return notes


def _canvas_remarks(request: Request, canvas: Canvas, sampled: tuple[int, int]) -> list[str]:
    """`request` is as the user gave it. Inpainting clients often send a size out of habit."""
    own, notes = "the first reference's {}×{}".format(*canvas.size), []
    if sampled != canvas.size:
        notes.append("The edit is sampled at {}×{}, and resized to {}.".format(*sampled, own))
    overruled = {
        Option("size"): request.size not in (None, canvas.size),
        Option("aspect"): request.aspect is not None,
        Option("keep_size", False): request.keep_size is False,
    }
    reason: Part = Option("keep_size") if request.mask is None else "a mask"
    return notes + [
        Message("With ", reason, f" the result has {own}, so ", option, " has no effect.")
        for option, is_overruled in overruled.items()
        if is_overruled
    ]


def _family_remarks(request: Request, checkpoint: Checkpoint, grid: Grid | None) -> list[str]:
    """`request` is as the user gave it."""
    family, stride, notes = checkpoint.family, checkpoint.vq_config.stride, []
    if family.trained_grid not in (None, grid):
        size = _size(family.trained_grid, stride)
        notes.append(f"{checkpoint.name} was trained at {size} only. Other sizes may look worse.")
    guidance = checkpoint.settings.defaults_for(request.task).get("guidance", request.guidance)
    if family.guidance_note and request.task in SINGLE_IMAGE and guidance is None:
        notes.append(family.guidance_note)
    return notes
