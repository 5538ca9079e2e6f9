"""`GET /v1/models`: the model and its adapters, with the limits and defaults that clients need."""

import time
from collections.abc import Mapping
from typing import Any

from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.media.pictures import MAX_PIXELS
from emu_gen.pipeline import Pipeline
from emu_gen.pipeline.plan import usual_outline
from emu_gen.request import MAX_REFERENCES
from emu_gen.server import schemas
from emu_gen.server.bodies import MAX_TEXT
from emu_gen.server.fields import MAX_COUNT, MAX_PARTIALS
from emu_gen.server.planning import MAX_KEPT, RequestPlanner
from emu_gen.server.replies import KEEP_ALIVE
from emu_gen.server.uploads import MAX_BODY
from emu_gen.sizes import MAX_SIDE

# For a model that brings no examples of its own.
_EXAMPLES = {
    "t2i": (
        "A red fox asleep in fresh snow, in soft morning light",
        'A bakery window with a hand-painted sign that reads "Fresh Bread"',
        "一幅水墨画：雾中的山峰和一叶小舟",
    ),
    "x2i": (
        "Turn this into a watercolour painting",
        "Make it a snowy evening",
        "Put the subject of the first picture into the scene of the second",
    ),
    "ask": ("Describe this picture", "What does the text in this picture say?"),
    "story": (
        "A paper boat travels from a gutter to the sea",
        "A small robot plants the first garden on the Moon",
    ),
    "howto": ("How to fold a paper crane", "How to make a French omelette"),
}


def describe_model(planner: RequestPlanner, name: str) -> schemas.Model:
    """OpenAI's model object, with our own fields from `options` on."""
    pipeline, adapters = planner.pipeline, planner.models[name]
    checkpoint = adapters.on(pipeline.checkpoint)
    tasks = {t: _describe_task(checkpoint, t, planner.defaults) for t in checkpoint.family.tasks}
    model: schemas.Model = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "emu-gen",
        "options": _describe_options(pipeline),
        "vq": pipeline.record["vq"],
        "adapters": pipeline.record_of(adapters).get("lora", []),
        "limits": {
            "n": MAX_COUNT,
            "partial_images": MAX_PARTIALS,
            "references": MAX_REFERENCES,
            "body_bytes": MAX_BODY,
            "text_characters": MAX_TEXT,
            "picture_pixels": MAX_PIXELS,
            "kept_size_pixels": MAX_KEPT,
            "side_pixels": MAX_SIDE * checkpoint.vq_config.stride,
            "heartbeat_seconds": KEEP_ALIVE,
        },
        "tasks": tasks,
    }
    return {**model, "parent": checkpoint.name} if adapters else model


def _describe_options(pipeline: Pipeline) -> dict[str, Any]:
    """The model options in effect, but for those that could name a path."""
    placement = pipeline.placement
    same = ("quantize", "kv_cache", "compile", "max_autotune", "offload")
    return {name: getattr(placement, name) for name in same} | {
        "device": str(placement.device),
        "dtype": str(placement.dtype).removeprefix("torch."),
        "batch_size": pipeline.batch_size,
        "tensor_parallel": placement.ranks,
    }


def _describe_task(checkpoint: Checkpoint, task: str, defaults: Mapping[str, Any]) -> schemas.Task:
    options, settings = usual_outline(checkpoint, task, defaults).options, checkpoint.settings
    # A model that knows only a list of words could not read our examples.
    examples = settings.examples.get(task, () if settings.words else _EXAMPLES.get(task, ()))
    return {
        "defaults": {k: v for k, v in options.items() if k != "task"},
        "examples": [one for one in examples if isinstance(one, str)],
    }
