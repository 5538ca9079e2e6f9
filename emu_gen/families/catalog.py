"""The published models that emu-gen knows by name, and can judge before asking the hub."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from emu_gen.errors import OptionError
from emu_gen.families import emu35, flashar, u0
from emu_gen.families.base import Family
from emu_gen.messages import Message, Option
from emu_gen.model.config import EMU35, ModelConfig
from emu_gen.tasks import SINGLE_IMAGE

IMAGE_MODEL = "BAAI/Emu3.5-Image"
GENERAL_MODEL = "BAAI/Emu3.5"
DEFAULT_VQ = "BAAI/Emu3.5-VisionTokenizer"
DEMO, DEMO_FLASH = "demo", "demo-flash"
DEMOS = {DEMO: emu35.IMAGE, DEMO_FLASH: flashar.U0_FLASH}  # these ship with the package

U0_4B = replace(EMU35, width=2560, feed_forward=9728, layers=36, heads=32)
FLASHAR = replace(EMU35, vertical_layers=4, vertical_start=60, gate_width=640)


@dataclass(frozen=True)
class KnownModel:
    name: str  # the shortest that --model takes
    hub_id: str
    family: Family
    config: ModelConfig  # as published. Loading reads the shape from the files themselves


KNOWN_MODELS = (
    KnownModel(IMAGE_MODEL, IMAGE_MODEL, emu35.IMAGE, EMU35),
    KnownModel(GENERAL_MODEL, GENERAL_MODEL, emu35.GENERAL, EMU35),
    KnownModel("u0-flash", "XiaomiRobotics/Xiaomi-Robotics-U0-FlashAR", flashar.U0_FLASH, FLASHAR),
    KnownModel("emu3.5-flash", "lxazjk/Emu3.5-Image-FlashAR", flashar.EMU35_FLASH, FLASHAR),
    KnownModel("u0", "XiaomiRobotics/Xiaomi-Robotics-U0", u0.U0, EMU35),
    KnownModel("u0-4b", "XiaomiRobotics/Xiaomi-Robotics-U0-4B", u0.U0, U0_4B),
)


def rarest_task(tasks: Iterable[str]) -> str:
    """A model that does this one does them all. A picture stands for an edit too."""
    return next((task for task in tasks if task not in SINGLE_IMAGE), "t2i")


def default_model(task: str) -> str:
    return IMAGE_MODEL if task in SINGLE_IMAGE else GENERAL_MODEL


def recommended_models(task: str) -> list[KnownModel]:
    """Those that may be chosen for a user, in order of preference on a card. The last is the
    smallest."""
    names = ("u0-flash", default_model(task), "u0-4b")
    by_name = {model.name: model for model in KNOWN_MODELS if task in model.family.tasks}
    return [by_name[name] for name in names if name in by_name]


def known_model(name: str) -> KnownModel | None:
    """By its short name or its hub id, unless a folder has that name."""
    if os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return None
    return next((model for model in KNOWN_MODELS if name in (model.name, model.hub_id)), None)


def short_name(name: str) -> str:
    """The shortest that `model` takes for the same model."""
    known = known_model(name)
    return known.name if known and known_model(known.name) else name


def is_ours(name: str) -> bool:
    """Whether a picture or a batch folder may choose this model, since the name opens no path.

    A folder would be loaded in place of the model whose name it has, except for `demo`.
    """
    if name in DEMOS:
        return name == DEMO or not Path(name).is_dir()
    return known_model(name) is not None


def other_purpose(model: str, family: Family) -> Message | None:
    """A note for U0's `-Sequence` models, which only their names tell from the others."""
    if family is u0.U0 and re.search(r"u0([-_]4b)?[-_]sequence", model, re.IGNORECASE):
        return Message(
            f"{model} was released for interleaved robot tasks, which are not supported, and may "
            "draw badly. For pictures, use ",
            Option("model", "u0-4b" if "4b" in model.lower() else "u0"),
            ".",
        )
    return None


def check_task(model: str, family: Family, task: str) -> None:
    if task not in family.tasks:
        able = [known.name for known in KNOWN_MODELS if task in known.family.tasks]
        able += [name for name, demo in DEMOS.items() if task in demo.tasks]
        raise OptionError(
            "task",
            f"{model} cannot do {task}, only {' and '.join(family.tasks)}. These models can: "
            f"{', '.join(able)}.",
        )
