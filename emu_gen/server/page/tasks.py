"""What the page offers for each task, suited to the loaded model."""

from PIL import Image

from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.server.planning import RequestPlanner, make_request
from emu_gen.sizes import PRESETS

LABELS = {"t2i": "Generate", "x2i": "Edit", "story": "Story", "howto": "How-to"}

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
    "story": (
        "A paper boat travels from a gutter to the sea",
        "A small robot plants the first garden on the Moon",
    ),
    "howto": ("How to fold a paper crane", "How to make a French omelette"),
}


def examples_for(checkpoint: Checkpoint, task: str) -> list[str]:
    settings = checkpoint.settings
    usual = () if settings.words else _EXAMPLES[task]  # a model with few words cannot read ours
    return [one for one in settings.examples.get(task, usual) if isinstance(one, str)]


def guidance_for(planner: RequestPlanner, task: str) -> float:
    images = [Image.new("RGB", (64, 64))] if task == "x2i" else []
    request = make_request(planner.defaults, {"prompt": "a", "task": task}, images)
    guidance = planner.pipeline.plan(request).request.guidance
    assert guidance is not None
    return guidance


def shapes() -> list[tuple[str, str]]:
    ratios = [f"{width}:{height}" for width, height in PRESETS]
    return [("Default", ""), *((ratio, ratio) for ratio in ratios), ("Model's choice", "auto")]
