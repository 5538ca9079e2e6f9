"""BAAI's Emu3.5 and Emu3.5-Image. Their files differ only in the values of the weights."""

from dataclasses import replace
from typing import Any

from emu_gen.families.base import ASSISTANT, Family, assistant_for

SAMPLING = {
    "guidance": 3.0,
    "top_p": 1.0,
    "temperature": 1.0,
    "text_top_k": 1024,
    "text_top_p": 0.9,
    "text_temperature": 1.0,
}
SINGLE = SAMPLING | {"top_k": 5120, "area": 1024**2, "max_text_tokens": 1024, "max_images": 1}
_INTERLEAVED = SAMPLING | {"top_k": 10240, "area": 720**2, "aspect": "auto"}
_TASKS: dict[str, dict[str, Any]] = {
    "t2i": SINGLE | {"guidance": 5.0, "aspect": "4:3"},
    "x2i": SINGLE,
    "story": _INTERLEAVED,
    "howto": _INTERLEAVED | {"text_top_k": 200, "text_top_p": 0.8, "text_temperature": 0.7},
    "explore": _INTERLEAVED,
    "vla": _INTERLEAVED,
    "ask": _INTERLEAVED,
}


def _system_prompts(task: str) -> tuple[str, str]:
    system = ASSISTANT if task == "ask" else assistant_for(task)
    if task == "howto":
        system += " Please generate a response with interleaved text and images."
    return system, ASSISTANT


IMAGE = Family("emu3.5-image", _TASKS, _system_prompts)
GENERAL = Family(
    "emu3.5",
    _TASKS | {task: _TASKS[task] | {"guidance": 2.0} for task in ("t2i", "x2i")},
    _system_prompts,
)
EITHER = replace(
    IMAGE,
    name="emu3.5-either",
    guidance_note="The folder's name does not say whether this is Emu3.5-Image or Emu3.5, so the "
    "guidance is Emu3.5-Image's. Emu3.5 needs a guidance of 2.",
)


def by_name(name: str) -> Family:
    """`name` is a hub id or a folder's name."""
    name = name.rpartition("/")[2].lower()
    if name == "emu3.5":
        return GENERAL
    return IMAGE if "emu3.5-image" in name else EITHER
