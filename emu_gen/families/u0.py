"""Xiaomi's U0 models: Emu3.5's network, in two sizes, with prompts of their own."""

from emu_gen.families.base import ASSISTANT, Family, assistant_for
from emu_gen.families.emu35 import SINGLE

MODEL_TYPE = "unis"

_SINGLE = SINGLE | {"max_text_tokens": 0}


def _system_prompts(task: str) -> tuple[str, str]:
    system = assistant_for(task) if task == "t2i" else ASSISTANT
    return system, system


U0 = Family("u0", {"t2i": _SINGLE | {"aspect": "1:1"}, "x2i": _SINGLE}, _system_prompts)
