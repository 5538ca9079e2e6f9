"""Imports bitsandbytes without letting it reach the network.

PEFT and diffusers import it wherever it is installed. On some CPUs that import downloads and loads
a compiled kernel from the hub, which we never use.
"""

import importlib
import importlib.util
import logging
import sys


def import_bitsandbytes() -> None:
    if "bitsandbytes" in sys.modules or importlib.util.find_spec("bitsandbytes") is None:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    downloader = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]  # so that importing it fails
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if downloader is not None:
            sys.modules["kernels"] = downloader
