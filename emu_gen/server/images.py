"""The replies of OpenAI's Images API, whole and streamed."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image

from emu_gen.pipeline import Done, Plan, Result
from emu_gen.server.fields import Wish
from emu_gen.server.orders import Order, number
from emu_gen.server.planning import notes_of, usage
from emu_gen.server.previews import Partial
from emu_gen.server.replies import KEEP_ALIVE, Events, encoded


@dataclass(frozen=True)
class Call:
    order: Order
    wish: Wish
    plan: Plan  # the first answer's. The others differ in their seeds alone

    def about(self) -> dict[str, Any]:
        caller = {"safety_identifier": self.wish.caller} if self.wish.caller else {}
        notes = self.wish.notes + notes_of(self.plan)
        return {"model": self.plan.checkpoint.name, "notes": notes} | caller


def describe(image: Image, wish: Wish) -> dict[str, Any]:
    return {
        "background": "opaque",
        "output_format": wish.format,
        "quality": "high",
        "size": f"{image.width}x{image.height}",
    }


async def _picture(result: Result, wish: Wish) -> dict[str, Any]:
    data = await encoded(result.images[0], wish, result.settings[0])
    return {"b64_json": data, "seed": result.request.seed, "text": result.text}


async def whole(call: Call) -> dict[str, Any]:
    done = {number(u): u.result async for u in call.order.updates() if isinstance(u, Done)}
    results = [done[index] for index in range(len(done))]
    return {
        "created": int(time.time()),
        "data": [await _picture(result, call.wish) for result in results],
        "usage": usage(call.plan, results),
        **describe(results[0].images[0], call.wish),
        **call.about(),
    }


async def streamed(call: Call) -> Events:
    family = "image_edit" if call.plan.references else "image_generation"
    sent: Counter[int] = Counter()

    def event(kind: str, image: Image, index: int) -> dict[str, Any]:
        head = {"type": f"{family}.{kind}", "created_at": int(time.time()), "index": index}
        return head | describe(image, call.wish)

    async for update in call.order.updates(KEEP_ALIVE):
        if update is None:
            yield None
        elif isinstance(update, Partial):
            canvas, index = update.on_canvas(), number(update)
            yield event("partial_image", canvas, index) | {
                "b64_json": await encoded(canvas, call.wish),
                "partial_image_index": sent[index],
                "finished_height": update.image.height,
            }
            sent[index] += 1
        elif isinstance(update, Done):
            result = update.result
            yield {
                **event("completed", result.images[0], number(update)),
                **await _picture(result, call.wish),
                "usage": usage(call.plan, [result]),
                **call.about(),
            }
