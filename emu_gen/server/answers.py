"""`POST /v1/answers`: text, reasoning and pictures as events, in the order that they are made."""

from collections.abc import AsyncIterator

from emu_gen.pipeline import Done, Passage, Picture, Progress, Rows, Text
from emu_gen.pipeline.previews import at_full_size
from emu_gen.server import schemas
from emu_gen.server.errors import notes_of
from emu_gen.server.images import ApiCall, likelihoods
from emu_gen.server.inspection import settings_of
from emu_gen.server.replies import KEEP_ALIVE, encoded
from emu_gen.server.submission import (
    AnswerQueued,
    AnswerStarted,
    NewTokens,
    PartialImage,
    Update,
    answer_number,
)

_PREVIEW_FORMAT = {"output_format": "jpeg", "output_compression": 80}


async def streamed(call: ApiCall) -> AsyncIterator[schemas.AnswerEvent | None]:
    async for update in call.submission.updates(KEEP_ALIVE):
        yield None if update is None else await _event(update, answer_number(update), call)


def _extent(number: int, at: Progress) -> schemas.Extent:
    extent: schemas.Extent = {"answer": number, "index": at.index, "rows": at.rows}
    return extent if at.diagonals is None else {**extent, "diagonals": at.diagonals}


async def _event(update: Update, number: int, call: ApiCall) -> schemas.AnswerEvent:
    options = call.options
    match update:
        case AnswerQueued():
            return {"type": "answer.queued", "answer": number}
        case AnswerStarted():
            request = call.plan.request.variant(number)
            return {
                "type": "answer.started",
                "answer": number,
                "task": request.task,
                "seed": request.seed,
                **settings_of(request.options(), call.model),
                **call.summary(),
            }
        case NewTokens(ids=ids):
            return {"type": "answer.tokens", "answer": number, "ids": ids}
        case Text(kind=kind, text=text):
            return {"type": "answer.text.delta", "answer": number, "kind": kind, "text": text}
        case Passage(kind=kind, text=text):
            return {"type": "answer.text.done", "answer": number, "kind": kind, "text": text}
        case Progress():
            return {
                "type": "answer.image.rows"
                if isinstance(update, Rows)
                else "answer.image.diagonals",
                **_extent(number, update),
                "grid": list(update.grid),
                "progress": update.done / update.total,
            }
        case PartialImage(at=at):
            if options.previews:
                options = options.model_copy(update=_PREVIEW_FORMAT)
            return {
                "type": "answer.image.partial",
                **_extent(number, at),
                "output_format": options.output_format,
                "b64_json": await encoded(at_full_size(update.image, at), options),
            }
        case Picture(index=index, image=image):
            notes: list[str] = []
            return {
                "type": "answer.image.done",
                "answer": number,
                "index": index,
                "size": f"{image.width}x{image.height}",
                "output_format": options.output_format,
                "b64_json": await encoded(image, options, update.settings, notes.append),
                **notes_of(notes),
            }
    assert isinstance(update, Done)
    result = update.result
    completed: schemas.AnswerCompleted = {
        "type": "answer.completed",
        "answer": number,
        "ended": result.ended,
        "usage": call.usage([result]),
        "passes": result.passes,
        "seconds": result.seconds,
        **likelihoods(result),
    }
    if options.tokens:
        completed["prompt_tokens"] = result.prompt_tokens
    return completed
