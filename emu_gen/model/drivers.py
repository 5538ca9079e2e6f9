"""What the system's driver shows of a card, and does with it, that torch does not say."""

import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

from emu_gen.model.devices import KINDS, architecture, device_name

BUILDS = "https://pytorch.org/get-started/locally/"
_HIDING = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_SMALLEST_CARD = 5 * 2**30  # bytes. AMD's driver also lists the small GPU inside many a CPU.


def why_no_card(root: Path = Path("/")) -> str | None:
    """Where torch sees no GPU and the machine has one: the cause and its remedy."""
    if any(name in os.environ for name in _HIDING):
        return None
    if _has_nvidia_card():
        maker, build, is_that_build = "NVIDIA", "CUDA", torch.version.cuda
    elif _has_amd_card(root):
        maker, build, is_that_build = "AMD", "ROCm", torch.version.hip
    else:
        return None
    remedy = f"Install its {build} build"
    if is_that_build and maker == "AMD":
        remedy = "Join the groups render and video, or install a build that suits the card"
    elif is_that_build:
        remedy = "Update the driver, or install a build for an older CUDA"
    return f"torch {torch.__version__} cannot use this machine's {maker} card. {remedy}: {BUILDS}"


def why_no_kernels(card: torch.device) -> str | None:
    """Torch warns of this itself for NVIDIA's cards. On AMD's it crashes at the first kernel."""
    if KINDS[card.type].ptx or any(architecture(card) in one for one in torch.cuda.get_arch_list()):
        return None
    return (
        f"torch {torch.__version__} lists no kernels for {device_name(card)} "
        f"({architecture(card)}), and may crash. Its other builds are at {BUILDS}"
    )


def spills_to_host(device: torch.device) -> bool:
    """Windows' driver, which serves WSL 2 too, goes on in host memory when a card is full."""
    is_windows = sys.platform == "win32" or "microsoft" in platform.release().lower()
    return KINDS[device.type].cuda_api and is_windows


def _has_nvidia_card() -> bool:
    with suppress(OSError, subprocess.SubprocessError):
        if program := shutil.which("nvidia-smi"):
            return (
                b"GPU 0" in subprocess.run([program, "-L"], capture_output=True, timeout=5).stdout
            )
    return False


def _has_amd_card(root: Path) -> bool:
    with suppress(OSError, ValueError):
        if (root / "dev/kfd").exists():  # A container lists the cards that it was not given too.
            sizes = root.glob("sys/class/drm/card*/device/mem_info_vram_total")
            return any(int(size.read_bytes()) >= _SMALLEST_CARD for size in sizes)
    return False
