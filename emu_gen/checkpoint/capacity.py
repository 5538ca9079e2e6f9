"""How much memory a device has for us."""

import torch

from emu_gen.checkpoint.footprint import start_bytes
from emu_gen.model.devices import KINDS
from vq_decoder.memory import free_bytes


def available(device: torch.device) -> int:
    """What is free now, plus what the process took to start, since an estimate counts that too."""
    return max(free_bytes(device), 0) + start_bytes(device)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if KINDS[device.type].cuda_api else "this machine"
