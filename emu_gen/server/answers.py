"""`POST /v1/answers`: text, reasoning and pictures as events, in the order that they are made."""

from dataclasses import replace
from typing import Any

from emu_gen.pipeline import Done, Passage, Picture, Progress, Rows, Text
from emu_gen.pipeline.previews import at_full_size
from emu_gen.server.images import ApiCall, likelihoods
from emu_gen.server.planning import usage
from emu_gen.server.replies import KEEP_ALIVE, Events, encoded
from emu_gen.server.submission import (
    AnswerQueued,
    AnswerStarted,
    NewTokens,
    PartialImage,
    Update,
    answer_number,
)

PREVIEW_QUALITY = 80


async def streamed(call: ApiCall) -> Events:
    async for update in call.submission.updates(KEEP_ALIVE):
        if update is None:
            yield None
        else:
            kind, content = await _event(update, call)
            yield {"type": f"answer.{kind}", "answer": answer_number(update)} | content


def _extent(at: Progress) -> dict[str, Any]:
    diagonals = {} if at.diagonals is None else {"diagonals": at.diagonals}
    return {"index": at.index, "rows": at.rows} | diagonals


async def _event(update: Update, call: ApiCall) -> tuple[str, dict[str, Any]]:
    match update:
        case AnswerQueued():
            return "queued", {}
        case AnswerStarted():
            request = call.plan.request.variant(answer_number(update))
            return "started", {"task": request.task, "seed": request.seed} | call.summary()
        case NewTokens(ids=ids):
            return "tokens", {"ids": ids}
        case Text(kind=kind, text=text):
            return "text.delta", {"kind": kind, "text": text}
        case Passage(kind=kind, text=text):
            return "text.done", {"kind": kind, "text": text}
        case Progress():
            name = "image.rows" if isinstance(update, Rows) else "image.diagonals"
            whole = {"grid": list(update.grid), "progress": update.done / update.total}
            return name, _extent(update) | whole
        case PartialImage(at=at):
            options = call.options
            if options.previews:
                options = replace(options, format="jpeg", compression=PREVIEW_QUALITY)
            return "image.partial", _extent(at) | {
                "output_format": options.format,
                "b64_json": await encoded(at_full_size(update.image, at), options),
            }
        case Picture(index=index, image=image):
            return "image.done", {
                "index": index,
                "size": f"{image.width}x{image.height}",
                "output_format": call.options.format,
                "b64_json": await encoded(image, call.options, update.settings),
            }
    assert isinstance(update, Done)
    result = update.result
    prompt = {"prompt_tokens": result.prompt_tokens} if call.options.tokens else {}
    return "completed", {
        "ended": result.ended,
        "usage": usage(call.plan, [result]),
        "passes": result.passes,
        "seconds": result.seconds,
        **likelihoods(result),
        **prompt,
    }
