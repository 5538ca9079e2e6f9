"""A request made concrete for one checkpoint. This needs no weights, so faults show early."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from PIL.Image import Image

from emu_gen.checkpoint.adapter_set import NO_ADAPTERS, AdapterSet
from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.defaults import NO_DEFAULTS, with_defaults
from emu_gen.engine.sampling import Sampling
from emu_gen.engine.spec import JobSpec, Lengths, count_branches
from emu_gen.errors import OptionError, TooLongError
from emu_gen.families.catalog import check_task
from emu_gen.media.pictures import ignore
from emu_gen.messages import Message, Option
from emu_gen.pipeline import references
from emu_gen.pipeline.canvas import Canvas
from emu_gen.pipeline.notes import notes_on, size_text
from emu_gen.pipeline.references import Origin, Unencoded
from emu_gen.request import Encoded, Request, check_options
from emu_gen.sizes import (
    MAX_SIDE,
    Grid,
    check_sides,
    grid_for_aspect,
    grid_for_ratio,
    grid_for_size,
)
from emu_gen.stream.parser import ImageSegment
from emu_gen.stream.prompt import Prompt, plain_words
from emu_gen.stream.rules import Rules
from emu_gen.stream.writer import write
from emu_gen.tasks import SINGLE_IMAGE

_ROOM_FOR_TEXT = 64  # positions that shrinking leaves free, since text may come before the image


class Outline(NamedTuple):
    """All that the memory for an answer depends on."""

    lengths: Lengths
    options: Mapping[str, Any]
    to_encode: tuple[Grid, ...]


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
    # The request, if codes stored in its references were taken before the VQ network was loaded.
    # They may be another network's, so the pipeline plans it again.
    unchecked: Request | None = None
    adapters: AdapterSet = NO_ADAPTERS

    @property
    def guidance(self) -> float:
        return 1.0 if self.request.guidance is None else self.request.guidance

    @property
    def window(self) -> int | None:
        """None chooses pass by pass."""
        return self.request.window if isinstance(self.request.window, int) else None

    @property
    def shown(self) -> list[ImageSegment | Unencoded]:
        """The references that are in the prompt."""
        return [] if self.request.is_redo else self.references

    @property
    def lengths(self) -> Lengths:
        grids = [one.grid for one in self.shown]
        branches = count_branches(self.guidance, self.rules, self.request.logits_processor)
        return _lengths(self.prompt, grids, branches, self.rules)

    @property
    def outline(self) -> Outline:
        grids = tuple(one.grid for one in self.references if isinstance(one, Unencoded))
        return Outline(self.lengths, self.request.options(), grids)

    def with_seed(self, seed: int | None) -> "Plan":
        """The plan of the same request with another seed. None draws one."""
        return replace(self, request=replace(self.request, seed=seed).seeded(), notes=[*self.notes])

    def spec(self, images: Sequence[ImageSegment]) -> JobSpec:
        """`images` are the references, encoded."""
        o = self.request.options()
        fixed = self.canvas.fixed_codes(images[0]) if self.canvas else ()
        return JobSpec(
            self.prompt.with_images(write(images[: len(self.shown)], self.checkpoint.vocabulary)),
            replace(self.rules, fixed_codes=fixed),
            o["seed"],
            self.guidance,
            Sampling(o["top_k"], o["top_p"], o["temperature"]),
            Sampling(o["text_top_k"], o["text_top_p"], o["text_temperature"]),
            self.window,
            images[0] if images else None,
            logprobs=bool(self.request.logprobs),
            lag=lag_in(o),
            adapters=self.adapters,
            logits_processor=self.request.logits_processor,
        )


def make_plan(
    request: Request,
    checkpoint: Checkpoint,
    vq: str | None = None,
    max_pixels: int | None = None,
    defaults: Mapping[str, Any] = NO_DEFAULTS,
    adapters: AdapterSet = NO_ADAPTERS,
) -> Plan:
    """`vq` is the VQ network's fingerprint, once it is loaded. `read_inputs` takes `max_pixels`.
    `defaults` are a front end's, which rank above the model's."""
    checkpoint = adapters.on(checkpoint)
    task, stride = request.task, checkpoint.vq_config.stride
    if request.size and not request.images:  # A front end's area would have no effect.
        defaults = {name: value for name, value in defaults.items() if name != "area"}
    given = with_defaults(request.options() | {"images": request.images}, check_options(defaults))
    options = resolve(given, checkpoint)
    read, canvas, said = references.read_inputs(request, max_pixels)
    notes: list[str] = [*said]
    pictures = [one.picture for one in read]
    options |= _canvas_options(request, options, canvas)
    if request.logits_processor is not None:
        options["guidance"] = None
    resolved, area = replace(request, **options).seeded(), options["area"]
    if canvas and resolved.mask_padding is not None:
        canvas = canvas.cropped(resolved.mask_padding, area)
        pictures[0] = pictures[0] if isinstance(pictures[0], Encoded) else canvas.view(pictures[0])
    prepared = [
        references.prepare(one, area, stride, vq, "area" not in given, notes.append)
        for one in pictures
    ]
    rules = _rules(options, checkpoint, prepared[0].grid if prepared else None)
    prompt, origins = prompt_for(resolved, checkpoint), tuple(one.origin for one in read)
    plan = Plan(
        resolved, prepared, rules, notes, checkpoint, prompt, canvas, origins, adapters=adapters
    )
    notes += notes_on(request, plan, "guidance" in given | checkpoint.settings.defaults_for(task))
    if vq is None and not all(isinstance(one, Unencoded) for one in prepared):
        plan = replace(plan, unchecked=request)
    if "area" not in given:
        plan = _shrink_to_fit(plan, pictures, vq)
        usual = [references.usual_grid(one, area, stride) for one in pictures]
        plan = replace(plan, area_replays=usual == [one.grid for one in plan.references])
    _check_length(plan.lengths, checkpoint.config.max_positions)
    return plan


def resolve(given: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """A request's options, which include its task, with the model's defaults filled in."""
    task, settings = given["task"], checkpoint.settings
    check_task(checkpoint.name, checkpoint.family, task)
    makers = check_options(checkpoint.family.tasks[task])
    stack = settings.defaults_for(task), makers, {"window": "auto"}
    return with_defaults(given, *stack) | ({"max_images": 1} if task in SINGLE_IMAGE else {})


def _canvas_options(
    request: Request, options: Mapping[str, Any], canvas: Canvas | None
) -> dict[str, Any]:
    """The options that the first reference settles, where the result keeps its size."""
    settled: dict[str, Any] = {"mask_padding": None}
    if canvas is not None:
        settled |= {"keep_size": True, "size": None, "aspect": None}
    if canvas is not None and request.is_redo:  # Its prompt is for the whole picture, at its size.
        settled["area"] = request.area or canvas.size[0] * canvas.size[1]
    elif request.is_blended and isinstance(request.images[0], Encoded):
        # Codes show the whole picture, unless the request that comes with them says otherwise.
        settled["mask_padding"] = request.options().get("mask_padding", "all")
    elif request.is_blended:
        settled["mask_padding"] = options.get("mask_padding", "auto")
    return settled


def lag_in(options: Mapping[str, Any]) -> int | None:
    return lag if isinstance(lag := options.get("lag"), int) else None


def usual_outline(
    checkpoint: Checkpoint, task: str = "t2i", defaults: Mapping[str, Any] = NO_DEFAULTS
) -> Outline:
    """For a short prompt that gives no options and, in an edit, one square reference."""
    options = resolve(with_defaults({"task": task}, check_options(defaults)), checkpoint)
    square = grid_for_ratio(1, options["area"], checkpoint.vq_config.stride)
    grids = (square,) if task == "x2i" else ()
    rules = _rules(options, checkpoint, square)
    template = checkpoint.family.prompt(checkpoint.tokenizer, checkpoint.vocabulary, task, "")
    branches = count_branches(options.get("guidance", 1), rules, None)
    lengths = _lengths(template, grids, branches, rules)
    _check_length(lengths, checkpoint.config.max_positions)
    return Outline(lengths, options, grids)


def _lengths(prompt: Prompt, grids: Sequence[Grid], branches: int, rules: Rules) -> Lengths:
    images = sum(grid.tokens for grid in grids)
    both = len(prompt.conditional) + images, len(prompt.unconditional) + images
    return Lengths(both[:branches], rules)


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
            sizes = " and ".join(size_text(one.grid, stride) for one in sized[1:])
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
    has_images = bool(request.images) and not request.is_redo
    return checkpoint.family.prompt(tokenizer, vocabulary, request.task, text, negative, has_images)


def _rules(options: Mapping[str, Any], checkpoint: Checkpoint, reference: Grid | None) -> Rules:
    task, is_diagonal = options["task"], checkpoint.family.diagonal
    grid = None if task == "ask" else _output_grid(options, checkpoint.vq_config.stride, reference)
    if is_diagonal and grid is None:
        raise OptionError("aspect", f"{checkpoint.name} cannot choose a shape. Give one, like 4:3.")
    if is_diagonal and lag_in(options):
        raise OptionError(
            "lag",
            f"{checkpoint.name} already draws a diagonal a pass, and takes no lag. Use ",
            *(Option("lag", "off"), "."),
        )
    return Rules(
        grid,
        needs_image=task in SINGLE_IMAGE,
        max_images=0 if task == "ask" else options.get("max_images"),
        max_text_tokens=0 if is_diagonal else options.get("max_text_tokens"),
        size_digits=checkpoint.settings.size_digits,
    )


def _output_grid(options: Mapping[str, Any], stride: int, reference: Grid | None) -> Grid | None:
    """None lets the model choose."""
    size, aspect = options.get("size"), options.get("aspect")
    if size is not None:
        return check_sides("size", grid_for_size(size[0], size[1], stride), stride)
    if aspect is None or aspect == "auto":
        return None if aspect else reference
    grid = grid_for_aspect(aspect, options["area"], stride)
    return check_sides("area" if min(grid) > MAX_SIDE // 4 else "aspect", grid, stride)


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
