"""Emu3.5's picture codec: pixels to codes and back. Importing the package loads no torch."""

import importlib
from typing import TYPE_CHECKING, Any

from vq_decoder.config import EMU35, VQConfig, VQError, read_config

if TYPE_CHECKING:
    from vq_decoder.codec import Codec
    from vq_decoder.model import VQModel

__all__ = ["EMU35", "Codec", "VQConfig", "VQError", "VQModel", "read_config"]

_NEED_TORCH = {"Codec": "codec", "VQModel": "model"}  # each name's module


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_NEED_TORCH[name]}"), name)
