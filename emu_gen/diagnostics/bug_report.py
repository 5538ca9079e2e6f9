"""What a bug report says of the machine, and what it leaves out."""

import logging
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import torch

from emu_gen import __version__
from emu_gen.checkpoint.source import size_text
from emu_gen.messages import Message, as_flag
from emu_gen.model.devices import KINDS, architecture, device_name
from emu_gen.model.kernels.toolchain import triton_version

_PACKAGES = ("torch", "triton", "safetensors", "huggingface-hub", "tiktoken", "numpy", "pillow")


@contextmanager
def collecting_notes() -> Iterator[list[str]]:
    notes: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            notes.append(Message.of_record(record).render(as_flag))
        return True

    loggers = [logging.getLogger(name) for name in ("emu_gen", "vq_decoder")]
    for logger in loggers:
        logger.addFilter(collect)
    try:
        yield notes
    finally:
        for logger in loggers:
            logger.removeFilter(collect)


def without_paths(text: str) -> str:
    """Of a path only the last name stays. The home folder goes first: it may hold a space."""
    if len((home := Path.home()).parts) > 1:
        text = text.replace(str(home), "~")
    return re.sub(r"""(?<![\w:/.])(?:~|[A-Za-z]:)?(?:[/\\][^\s/\\'"]+)+[/\\]""", ".../", text)


def environment(device: torch.device) -> dict[str, str]:
    found = {"emu-gen": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "absent"
    found["torch"] = torch.__version__  # with its build, which PyPI's metadata leaves out
    found["triton"] = triton_version() or "absent"  # which has other names on Windows and for AMD
    found["system"] = f"{platform.system()} {platform.machine()}"
    if (kind := KINDS[device.type]).cuda_api:
        card = torch.cuda.get_device_properties(device)
        if kind.ptx:
            found["cuda"] = f"{torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        else:
            found["rocm"] = str(torch.version.hip)
        found["device"] = f"{card.name}, {architecture(device)}, {size_text(card.total_memory)}"
    elif kind.wide:
        found["device"] = f"{device_name(device)}, macOS {platform.mac_ver()[0]}"
    else:
        cores = f"{torch.get_num_threads()} of {os.cpu_count()} threads"
        found["device"] = f"CPU, {torch.backends.cpu.get_cpu_capability()}, {cores}"
    return found
