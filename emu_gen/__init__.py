"""Make and edit pictures with BAAI's Emu3.5. Importing this package loads no torch."""

import importlib
from typing import TYPE_CHECKING, Any

from emu_gen.errors import EmuError, InputError
from emu_gen.options import ModelOptions
from emu_gen.request import Request

if TYPE_CHECKING:
    from emu_gen.checkpoint.qwen3 import load_qwen3
    from emu_gen.diffusers_pipeline import EmuPipeline as EmuPipeline  # an extra: not in __all__
    from emu_gen.media.metadata import save_picture
    from emu_gen.pipeline import Pipeline, Result

__version__ = "0.2.0"
__all__ = [
    "EmuError",
    "InputError",
    "ModelOptions",
    "Pipeline",
    "Request",
    "Result",
    "load_qwen3",
    "save_picture",
]

_HOMES = {
    "Pipeline": "emu_gen.pipeline",
    "Result": "emu_gen.pipeline",
    "load_qwen3": "emu_gen.checkpoint.qwen3",
    "save_picture": "emu_gen.media.metadata",
    "EmuPipeline": "emu_gen.diffusers_pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
