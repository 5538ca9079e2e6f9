"""What a user should be told about a request that is valid, but may not do what they expect."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from emu_gen.checkpoint.settings import ANY_WORD
from emu_gen.messages import Message, Option, Part
from emu_gen.request import Request
from emu_gen.sizes import Grid
from emu_gen.stream.prompt import plain_words
from emu_gen.tasks import SINGLE_IMAGE

if TYPE_CHECKING:
    from emu_gen.pipeline.plan import Plan

_LONGEST_USUAL_SIDE = 2048  # pixels


def notes_on(asked: Request, plan: "Plan", guidance_is_given: bool) -> list[str]:
    """`asked` is the request without its defaults."""
    notes = [*_on_prompt(plan), *_on_shape(asked, plan)]
    checkpoint, family = plan.checkpoint, plan.checkpoint.family
    if family.trained_grid not in (None, plan.rules.grid):
        size = size_text(family.trained_grid, checkpoint.vq_config.stride)
        notes.append(f"{checkpoint.name} was trained at {size} only. Other sizes may look worse.")
    if asked.logits_processor is not None:
        if asked.guidance is not None:
            effect = " has no effect: ", Option("logits_processor"), " takes its place."
            notes.append(Message(Option("guidance"), *effect))
    elif family.guidance_note and asked.task in SINGLE_IMAGE and not guidance_is_given:
        notes.append(family.guidance_note)
    if asked.mask_padding not in (None, "auto") and plan.request.mask_padding is None:
        cause = "This is no edit" if asked.task != "x2i" else "There is no mask"
        notes.append(Message(f"{cause}, so ", Option("mask_padding"), " has no effect."))
    if asked.size and asked.area and not asked.images:
        notes.append("The size is given and there is no reference, so the area has no effect.")
    elif (area := asked.area) and area <= _LONGEST_USUAL_SIDE:
        tiny = f" counts all the pixels, so {area} is tiny. Did you mean {area}x{area}?"
        notes.append(Message(Option("area"), tiny))
    return notes


def size_text(grid: Grid, stride: int) -> str:
    return "{}×{}".format(*grid.pixels(stride))


def _on_prompt(plan: "Plan") -> Iterator[str]:
    request, checkpoint = plan.request, plan.checkpoint
    if (known := checkpoint.settings.words) and ANY_WORD not in known:
        given = plain_words(f"{request.prompt} {request.negative_prompt or ''}")
        if unknown := [word for word in dict.fromkeys(given) if word not in known]:
            yield (
                f"The model {checkpoint.name} does not know {' '.join(unknown[:12])}, so the "
                f"result will not follow the prompt. It knows only: {', '.join(known)}."
            )
    if request.guidance is not None and request.guidance < 1:
        yield "A guidance below 1 weakens the prompt, and 0 ignores it. 1 is no guidance."
    if request.negative_prompt and request.guidance == 1:
        yield "At guidance 1 the negative prompt has no effect."


def _on_shape(asked: Request, plan: "Plan") -> Iterator[str]:
    request, grid, stride = plan.request, plan.rules.grid, plan.checkpoint.vq_config.stride
    if grid is None:
        return
    sampled = size_text(grid, stride)
    if plan.canvas is not None:
        whose = "the extended picture's" if asked.extend else "the first reference's"
        own = "{} {}×{}".format(whose, *plan.canvas.size)
        if crop := plan.canvas.crop:
            left, top = crop.left - plan.canvas.frame.left, crop.top - plan.canvas.frame.top
            part = "the {}×{} pixels from x={}, y={}".format(*crop.size, left, top)
            yield Message(
                f"The model sees {part}, at {sampled}. ",
                *(Option("mask_padding", "all"), " shows it the whole picture."),
            )
        elif grid.pixels(stride) != plan.canvas.size:
            yield f"The edit is sampled at {sampled}, and resized to {own}."
        # Inpainting clients often send a size out of habit, so this is not an error.
        overruled = {
            Option("size"): asked.size not in (None, plan.canvas.size),
            Option("aspect"): asked.aspect is not None,
            Option("keep_size", False): asked.keep_size is False,
        }
        reason: Part = Option("extend" if asked.extend else "keep_size")
        reason = reason if asked.mask is None else "a mask"
        for option in (option for option, is_overruled in overruled.items() if is_overruled):
            yield Message("With ", reason, f" the result has {own}, so ", option, " has no effect.")
    elif request.size not in (None, grid.pixels(stride)):
        yield "{}×{} is rounded to {}, multiples of {}.".format(*request.size, sampled, stride)
    elif request.size is None and request.aspect is None:
        yield Message(
            f"The first reference sets the shape: {sampled}, unless ",
            *(Option("size"), " or ", Option("aspect"), " chooses another."),
        )
