"""`POST /v1/answers`: text, reasoning and pictures as events, in the order that they are made."""

from dataclasses import replace
from typing import Any

from emu_gen.pipeline import Diagonals, Done, Passage, Picture, Rows, Text
from emu_gen.server.images import ApiCall
from emu_gen.server.planning import usage
from emu_gen.server.previews import PartialImage
from emu_gen.server.replies import KEEP_ALIVE, Events, encoded
from emu_gen.server.submission import AnswerStarted, NewTokens, Update, answer_number

PREVIEW_QUALITY = 80


async def streamed(call: ApiCall) -> Events:
    async for update in call.submission.updates(KEEP_ALIVE):
        if update is None:
            yield None
        else:
            kind, content = await _event(update, call)
            yield {"type": f"answer.{kind}", "answer": answer_number(update)} | content


async def _event(update: Update, call: ApiCall) -> tuple[str, dict[str, Any]]:
    match update:
        case AnswerStarted():
            request = call.plan.request.variant(answer_number(update))
            return "started", {"task": request.task, "seed": request.seed} | call.summary()
        case NewTokens(ids=ids):
            return "tokens", {"ids": ids}
        case Text(kind=kind, text=text):
            return "text.delta", {"kind": kind, "text": text}
        case Passage(kind=kind, text=text):
            return "text.done", {"kind": kind, "text": text}
        case Rows(index=index, grid=grid, rows=rows) | Diagonals(index=index, grid=grid, rows=rows):
            content = {"index": index, "rows": rows, "grid": list(grid)}
            if update.diagonals is not None:  # out of rows + columns - 1
                content["diagonals"] = update.diagonals
            return "image.rows" if isinstance(update, Rows) else "image.diagonals", content
        case PartialImage(at=at):
            options = call.options
            if options.previews:
                options = replace(options, format="jpeg", compression=PREVIEW_QUALITY)
            return "image.partial", {
                "index": at.index,
                "rows": at.rows,
                "output_format": options.format,
                "b64_json": await encoded(update.on_canvas(), options),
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
    return "completed", {
        "ended": result.ended,
        "usage": usage(call.plan, [result]),
        "passes": result.passes,
        "seconds": result.seconds,
    }
