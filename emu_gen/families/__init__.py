"""Model families: the templates, tasks, defaults and decoding order that a checkpoint expects."""

from collections.abc import Iterable, Mapping
from typing import Any

from emu_gen.families import emu35, flashar, u0
from emu_gen.families.base import Family

__all__ = ["FAMILIES", "Family", "recognise"]

FAMILIES = {
    family.name: family
    for family in (
        emu35.IMAGE,
        emu35.GENERAL,
        emu35.EITHER,
        u0.U0,
        flashar.U0_FLASH,
        flashar.EMU35_FLASH,
    )
}


def recognise(config: Mapping[str, Any], tensors: Iterable[str], name: str) -> Family:
    """From `config.json` and the tensors' names. `name` only tells BAAI's two models apart."""
    stored = FAMILIES.get(config.get("emu_gen", {}).get("family"))
    if stored not in (None, emu35.EITHER):
        return stored
    is_u0 = str(config.get("model_type")).lower() == u0.MODEL_TYPE
    if flashar.has_vertical_branch(tensors):
        return flashar.U0_FLASH if is_u0 else flashar.EMU35_FLASH
    return u0.U0 if is_u0 else emu35.by_name(name)
