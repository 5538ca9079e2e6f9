"""What each kind of device can do. Code asks for the fact that it needs, never for the kind."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from emu_gen.errors import OptionError
from emu_gen.messages import Option


@dataclass(frozen=True, kw_only=True)
class DeviceKind:
    own_memory: bool = False  # It is apart from the host's, so offloading frees some.
    wide: bool = False  # A pass of many rows costs little more than a pass of one.
    cuda_api: bool = False  # `torch.cuda` selects it, waits for it, names it and counts its memory.
    ptx: bool = False  # It runs NVIDIA's instructions, and its compute capability is NVIDIA's.
    triton: bool = False  # Our Triton kernels run on it, and compiling is the default.
    graphs: bool = False  # A pass can be captured and replayed as a CUDA graph.
    fp8: bool = False  # Some devices of this kind have fp8 arithmetic.
    float64: bool = True
    products: Literal["cpu", "triton", "metal"] = "cpu"  # whose kernels multiply by integers
    collectives: str = "gloo"  # The backend of `torch.distributed`.
    # Torch builds and keeps a program for each length of attention, so lengths are rounded up.
    pads_attention: bool = False
    # It only generates, by the plain path in one process, and must match the CPU on loading.
    experimental: bool = False


CPU = DeviceKind()
CUDA = DeviceKind(
    own_memory=True,
    wide=True,
    cuda_api=True,
    ptx=True,
    triton=True,
    graphs=True,
    fp8=True,
    products="triton",
    collectives="nccl",
)
ROCM = replace(CUDA, ptx=False)  # AMD's cards. Their build of torch calls them `cuda` too.
MPS = DeviceKind(wide=True, float64=False, products="metal", pads_attention=True, experimental=True)
KINDS = {"cpu": CPU, "cuda": ROCM if torch.version.hip else CUDA, "mps": MPS}  # by `device.type`

# The beginnings of AMD's names. Matrix cores came with the MI100 and the Radeon RX 7000 series.
_AMD_MATRIX_CORES = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
_AMD_FP8 = ("gfx95", "gfx12")  # The MI300's fp8 is e4m3fnuz, and our weights are e4m3fn.


def device_name(device: torch.device) -> str:
    if KINDS[device.type] is MPS:
        return torch.backends.mps.get_name()
    return torch.cuda.get_device_name(device) if KINDS[device.type].cuda_api else "this machine"


def nvidia_capability(device: torch.device) -> tuple[int, int] | None:
    """Torch gives AMD's cards a capability too, by which an MI200 would pass for an H100."""
    return torch.cuda.get_device_capability(device) if KINDS[device.type].ptx else None


def architecture(card: torch.device) -> str:
    """As its maker's compiler names it, such as sm_89 or gfx1100."""
    if capability := nvidia_capability(card):
        return "sm_{}{}".format(*capability)
    return torch.cuda.get_device_properties(card).gcnArchName.partition(":")[0]


def triton_has_tensor_cores(card: torch.device) -> bool:
    """On older cards it multiplies in ordinary registers, which only a narrow tile fits into."""
    if capability := nvidia_capability(card):
        return capability >= (8, 0)
    return architecture(card).startswith(_AMD_MATRIX_CORES)


def default_dtype(device: torch.device) -> torch.dtype:
    kind = KINDS[device.type]
    if kind.cuda_api and not triton_has_tensor_cores(device):  # the same cards lack bfloat16
        return torch.float16
    return torch.bfloat16 if kind.wide else torch.float32


def with_float64(device: torch.device) -> torch.device:
    """Where to do the work of `device` that needs float64."""
    return device if KINDS[device.type].float64 else torch.device("cpu")


def shared_memory(card: torch.device) -> int:
    """Bytes a multiprocessor. On AMD's cards a block may take them all, so its limit serves."""
    found = torch.cuda.get_device_properties(card)
    is_nvidia = KINDS[card.type].ptx
    return found.shared_memory_per_multiprocessor if is_nvidia else found.shared_memory_per_block


def why_no_fp8(device: torch.device) -> str | None:
    """None where fp8 weights run, as they do on a CPU, which dequantises them."""
    kind = KINDS[device.type]
    if not kind.fp8:
        return None if kind is CPU else f"torch has no fp8 on {device.type}"
    if capability := nvidia_capability(device):
        has_it, needed = capability >= (8, 9), "an Ada card or newer (sm_89)"
    else:
        has_it = architecture(device).startswith(_AMD_FP8)
        needed = "an RX 9000 (gfx12) or an MI350 (gfx950)"
    if has_it:
        return None
    return f"fp8 needs {needed}, and {device_name(device)} is {architecture(device)}"


def check_more_than_generating(device: torch.device, work: str) -> None:
    if KINDS[device.type].experimental:
        cause = f"{device.type} only generates. For {work}, use "
        raise OptionError("device", cause, Option("device", "cpu"), " or a card.")


def idle_apple_gpu(device: torch.device) -> bool:
    """Whether `device` is the CPU of a Mac whose GPU torch can use."""
    return device.type == "cpu" and torch.backends.mps.is_available()
