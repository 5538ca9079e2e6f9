"""The one door to generation. Every front end goes through `Pipeline`."""

import importlib
from typing import TYPE_CHECKING, Any

from emu_gen.pipeline.events import (
    Diagonals,
    Done,
    Event,
    Failed,
    Passage,
    Picture,
    Progress,
    Result,
    Rows,
    Text,
)

if TYPE_CHECKING:
    from emu_gen.pipeline.pipeline import Pipeline
    from emu_gen.pipeline.plan import Plan

__all__ = [
    "Diagonals",
    "Done",
    "Event",
    "Failed",
    "Passage",
    "Picture",
    "Pipeline",
    "Plan",
    "Progress",
    "Result",
    "Rows",
    "Text",
]


def __getattr__(name: str) -> Any:
    """Imports `Pipeline` and `Plan` late, because they load torch and a client needs neither."""
    if name not in ("Pipeline", "Plan"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{name.lower()}"), name)
