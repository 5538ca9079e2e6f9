"""What each kind of device can do. Code asks for the fact that it needs, never for the kind."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, kw_only=True)
class DeviceKind:
    own_memory: bool  # It is apart from the host's, so offloading frees some.
    wide: bool  # A pass of many rows costs little more than a pass of one.
    cuda_api: bool  # `torch.cuda` selects it, waits for it, names it and counts its memory.
    triton: bool  # Our Triton kernels run on it, and compiling is the default.
    graphs: bool  # A pass can be captured and replayed as a CUDA graph.
    fp8: bool  # Some devices of this kind have fp8 arithmetic.
    collectives: str  # The backend of `torch.distributed`.


CPU = DeviceKind(
    own_memory=False,
    wide=False,
    cuda_api=False,
    triton=False,
    graphs=False,
    fp8=False,
    collectives="gloo",
)
CUDA = DeviceKind(
    own_memory=True,
    wide=True,
    cuda_api=True,
    triton=True,
    graphs=True,
    fp8=True,
    collectives="nccl",
)
KINDS = {"cpu": CPU, "cuda": CUDA}  # by `torch.device.type`


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if KINDS[device.type].cuda_api else "this machine"


def triton_has_tensor_cores(device: torch.device) -> bool:
    """Before Ampere it multiplies in ordinary registers, which only a narrow tile fits into."""
    return torch.cuda.get_device_capability(device) >= (8, 0)
