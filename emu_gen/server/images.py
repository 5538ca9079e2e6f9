"""The replies of OpenAI's Images API, whole and streamed."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image

from emu_gen.pipeline import Done, Plan, Result
from emu_gen.pipeline.previews import at_full_size
from emu_gen.server import schemas
from emu_gen.server.errors import notes_of
from emu_gen.server.fields import ApiOptions
from emu_gen.server.replies import KEEP_ALIVE, encoded
from emu_gen.server.submission import PartialImage, Submission, answer_number


@dataclass(frozen=True)
class ApiCall:
    submission: Submission
    options: ApiOptions
    plan: Plan  # The plan of the first answer. The others differ only in their seeds.
    model: dict[str, Any]  # as pictures record it

    def summary(self) -> schemas.Summary:
        notes = notes_of([*self.options.notes, *self.plan.notes])
        summary: schemas.Summary = {"model": self.options.model, **notes}
        if caller := self.options.safety_identifier or self.options.user:
            summary["safety_identifier"] = caller
        return summary

    def usage(self, results: Sequence[Result]) -> schemas.Usage:
        """Token counts in OpenAI's format. An image counts with its header and row ends."""
        read = self.plan.lengths.prompts[0]
        seen = sum(reference.grid.tokens for reference in self.plan.shown)
        written = sum(len(result.tokens) for result in results)
        drawn = sum(settings.grid.tokens for result in results for settings in result.settings)
        return {
            "input_tokens": read,
            "input_tokens_details": {"image_tokens": seen, "text_tokens": read - seen},
            "output_tokens": written,
            "output_tokens_details": {"image_tokens": drawn, "text_tokens": written - drawn},
            "total_tokens": read + written,
        }


def likelihoods(result: Result) -> schemas.Likelihoods:
    return {} if result.logprobs is None else {"tokens": result.tokens, "logprobs": result.logprobs}


def _format_of(image: Image, options: ApiOptions) -> schemas.ImageFormat:
    is_opaque = options.opaque or options.output_format == "jpeg" or not image.has_transparency_data
    return {
        "background": "opaque" if is_opaque else "transparent",
        "output_format": options.output_format,
        "quality": "high",
        "size": f"{image.width}x{image.height}",
    }


async def _picture(result: Result, options: ApiOptions) -> schemas.ImageResult:
    data = await encoded(result.images[0], options, result.settings[0], options.notes.append)
    assert result.request.seed is not None
    about: schemas.ImageResult = {"seed": result.request.seed, "text": result.text}
    if options.response_format == "url" and not options.stream:
        about["url"] = f"data:image/{options.output_format};base64,{data}"
    else:
        about["b64_json"] = data
    return {**about, **likelihoods(result)}


async def whole(call: ApiCall) -> schemas.Images:
    done = {
        answer_number(u): u.result async for u in call.submission.updates() if isinstance(u, Done)
    }
    results = [done[index] for index in range(len(done))]
    return {
        "created": int(time.time()),
        "data": [await _picture(result, call.options) for result in results],
        "usage": call.usage(results),
        **_format_of(results[0].images[0], call.options),
        **call.summary(),
    }


async def streamed(
    call: ApiCall,
) -> AsyncIterator[schemas.ImagePartial | schemas.ImageCompleted | None]:
    edits = bool(call.plan.references)
    sent: Counter[int] = Counter()

    def event(image: Image, index: int) -> schemas.ImageEvent:
        return {"created_at": int(time.time()), "index": index, **_format_of(image, call.options)}

    async for update in call.submission.updates(KEEP_ALIVE):
        if update is None:
            yield None
        elif isinstance(update, PartialImage):
            canvas, index = at_full_size(update.image, update.at), answer_number(update)
            yield {
                "type": "image_edit.partial_image" if edits else "image_generation.partial_image",
                **event(canvas, index),
                "b64_json": await encoded(canvas, call.options),
                "partial_image_index": sent[index],
                "finished_height": canvas.height * update.at.rows // update.at.grid.rows,
            }
            sent[index] += 1
        elif isinstance(update, Done):
            yield {
                "type": "image_edit.completed" if edits else "image_generation.completed",
                **event(update.result.images[0], answer_number(update)),
                **await _picture(update.result, call.options),
                "usage": call.usage([update.result]),
                **call.summary(),
            }
