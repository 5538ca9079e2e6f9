"""A picture's likelihood: the engine decodes as usual, but takes its codes in place of samples."""

from dataclasses import replace

from emu_gen.checkpoint.adapter_set import AdapterSet
from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.engine.methods.window import WINDOWS
from emu_gen.engine.spec import JobSpec
from emu_gen.families.catalog import check_task
from emu_gen.io import values
from emu_gen.media.pictures import open_picture
from emu_gen.messages import Message
from emu_gen.pipeline import references
from emu_gen.pipeline.plan import Plan, make_plan
from emu_gen.pipeline.references import Unencoded
from emu_gen.request import Encoded, Reference, Request, read_picture_option
from emu_gen.stream.parser import ImageSegment
from emu_gen.stream.writer import write


def plan_score(
    picture: Reference,
    request: Request,
    checkpoint: Checkpoint,
    vq: str | None,
    adapters: AdapterSet,
) -> tuple[Plan, ImageSegment | Unencoded]:
    """The plan of an unguided answer that is this picture alone, and the picture, sized as a
    reference is. `request` has the prompt, and may have references and an area."""
    check_task(checkpoint.name, checkpoint.family, request.task)
    area = request.area or checkpoint.defaults(request.task)["area"]
    stride = checkpoint.vq_config.stride
    notes: list[Message] = []
    if not isinstance(picture, Encoded):
        given = values.read_value("picture", picture, read_picture_option)
        picture = open_picture(given, note=notes.append)
    sized = references.prepare(picture, area, stride, vq, request.area is None, notes.append)
    request = replace(
        request,
        size=sized.grid.pixels(stride),
        area=request.area if request.images else None,
        guidance=1,
        max_text_tokens=0,
        window=WINDOWS[-1],
        lag="off",
        logprobs=True,
    )
    plan = make_plan(request, checkpoint, vq, adapters=adapters)
    return replace(plan, notes=[*notes, *plan.notes]), sized


def score_spec(plan: Plan, images: list[ImageSegment], picture: ImageSegment) -> JobSpec:
    """The picture is also the guess at itself, so every window holds in full."""
    given = tuple(write([picture], plan.checkpoint.vocabulary))
    return replace(plan.spec(images), given=given, reference=picture, fills=("reference",))
