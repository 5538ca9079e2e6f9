"""Emu3.5's picture codec: pixels to codes and back. Importing the package loads no torch.

Other packages import from this top level only.
"""

import importlib
from typing import TYPE_CHECKING, Any

from vq_decoder.config import CONFIG_FILES, EMU35, VQConfig, VQError, read_config

if TYPE_CHECKING:
    from vq_decoder.codec import Codec
    from vq_decoder.compiling import Compiled as Compiled
    from vq_decoder.compiling import first_line as first_line
    from vq_decoder.compiling import use_disk_cache as use_disk_cache
    from vq_decoder.memory import is_out_of_memory as is_out_of_memory
    from vq_decoder.model import Part as Part
    from vq_decoder.model import VQModel
    from vq_decoder.model import from_pixels as from_pixels
    from vq_decoder.model import random_model as random_model
    from vq_decoder.model import to_pixels as to_pixels
    from vq_decoder.selection import decibels as decibels

__all__ = ["CONFIG_FILES", "EMU35", "Codec", "VQConfig", "VQError", "VQModel", "read_config"]

# By module. Those outside `__all__` are helpers that emu_gen shares, and may change.
_NEED_TORCH = {
    "codec": ("Codec",),
    "compiling": ("Compiled", "first_line", "use_disk_cache"),
    "memory": ("is_out_of_memory",),
    "model": ("Part", "VQModel", "from_pixels", "random_model", "to_pixels"),
    "selection": ("decibels",),
}


def __getattr__(name: str) -> Any:
    for module, names in _NEED_TORCH.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
