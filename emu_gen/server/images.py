"""The replies of OpenAI's Images API, whole and streamed."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image

from emu_gen.pipeline import Done, Plan, Result
from emu_gen.pipeline.previews import at_full_size
from emu_gen.server.fields import ApiOptions
from emu_gen.server.planning import notes_of, usage
from emu_gen.server.replies import KEEP_ALIVE, Events, encoded
from emu_gen.server.submission import PartialImage, Submission, answer_number


@dataclass(frozen=True)
class ApiCall:
    submission: Submission
    options: ApiOptions
    plan: Plan  # The plan of the first answer. The others differ only in their seeds.

    def summary(self) -> dict[str, Any]:
        caller = {"safety_identifier": self.options.caller} if self.options.caller else {}
        notes = self.options.notes + notes_of(self.plan)
        return {"model": self.plan.checkpoint.name, "notes": notes} | caller


def describe(image: Image, options: ApiOptions) -> dict[str, Any]:
    return {
        "background": "opaque",
        "output_format": options.format,
        "quality": "high",
        "size": f"{image.width}x{image.height}",
    }


def likelihoods(result: Result) -> dict[str, Any]:
    return {} if result.logprobs is None else {"tokens": result.tokens, "logprobs": result.logprobs}


async def _picture(result: Result, options: ApiOptions) -> dict[str, Any]:
    data = await encoded(result.images[0], options, result.settings[0])
    about = {"seed": result.request.seed, "text": result.text} | likelihoods(result)
    if options.as_url and not options.stream:
        return {"url": f"data:image/{options.format};base64,{data}"} | about
    return {"b64_json": data} | about


async def whole(call: ApiCall) -> dict[str, Any]:
    done = {
        answer_number(u): u.result async for u in call.submission.updates() if isinstance(u, Done)
    }
    results = [done[index] for index in range(len(done))]
    return {
        "created": int(time.time()),
        "data": [await _picture(result, call.options) for result in results],
        "usage": usage(call.plan, results),
        **describe(results[0].images[0], call.options),
        **call.summary(),
    }


async def streamed(call: ApiCall) -> Events:
    prefix = "image_edit" if call.plan.references else "image_generation"
    sent: Counter[int] = Counter()

    def event(kind: str, image: Image, index: int) -> dict[str, Any]:
        head = {"type": f"{prefix}.{kind}", "created_at": int(time.time()), "index": index}
        return head | describe(image, call.options)

    async for update in call.submission.updates(KEEP_ALIVE):
        if update is None:
            yield None
        elif isinstance(update, PartialImage):
            canvas, index = at_full_size(update.image, update.at), answer_number(update)
            yield event("partial_image", canvas, index) | {
                "b64_json": await encoded(canvas, call.options),
                "partial_image_index": sent[index],
                "finished_height": canvas.height * update.at.rows // update.at.grid.rows,
            }
            sent[index] += 1
        elif isinstance(update, Done):
            result = update.result
            yield {
                **event("completed", result.images[0], answer_number(update)),
                **await _picture(result, call.options),
                "usage": usage(call.plan, [result]),
                **call.summary(),
            }
