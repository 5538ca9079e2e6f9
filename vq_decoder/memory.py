"""How much memory the codec needs, from its config alone, and how much there is."""

import math
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import psutil
import torch
from torch import nn

from vq_decoder import strips, winograd
from vq_decoder.blocks import Attention, Downsample, Head, Residual, Upsample
from vq_decoder.config import VQConfig
from vq_decoder.model import SCORES_AT_ONCE, Part, hollow_model

# The controller's folder, and its files for the limit and the use, in cgroup v2 and v1.
_CGROUPS = {
    "": ("", "memory.max", "memory.current"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
}
_hollow = lru_cache(maxsize=4)(hollow_model)
# An allowance for cuDNN's and cuBLAS's workspaces, which PyTorch's allocator also holds.
_CUDA_WORKSPACE = 128 * 2**20
# A picture is worked on whole only where this many times its `working_bytes` are free.
HEADROOM = 1.25


def weight_bytes(config: VQConfig, only: Part | None = None) -> int:
    """The weights, which are float32 in every mode. `only` is as in `Codec.to`."""
    return 4 * sum(tensor.numel() for tensor in _hollow(config).part(only).parameters())


def working_bytes(
    config: VQConfig,
    rows: int,
    columns: int,
    *,
    encode: bool,
    half: bool,
    low_memory: bool,
    device_type: str,
) -> int:
    """The peak beyond the weights. Pictures run one at a time, so a batch needs no more."""
    size = 2 if half and not encode else 4
    on_cpu = device_type == "cpu"
    pixels = rows * columns * config.stride**2
    height, breadth = (rows * config.stride, columns * config.stride) if encode else (rows, columns)
    held = 4 * (3 * pixels if encode else rows * columns * config.embed_dim)
    peak = 0.0
    for layer in _hollow(config).layers(encode):
        strip = strips.strip_rows(layer, breadth, strips.STRIP_VALUES) if low_memory else None
        strip = min(strip or height, height)
        values, whole = _live_values(layer, height, breadth, strip), strip == height
        # Weights are copied as they are used: by oneDNN, to channels-last, to half precision.
        largest = max(tensor.numel() for tensor in layer.parameters())
        copies = on_cpu * (1 + encode) + (size == 2)
        if isinstance(layer, Upsample):
            values += largest * (16 + 4 * on_cpu) / 9
            height, breadth = 2 * height, 2 * breadth
        elif isinstance(layer, Residual) and on_cpu and not (encode or half) and whole:
            used = winograd.is_faster(layer.conv1, height, breadth)
            values += winograd.scratch_values(layer.conv1, breadth) if used else largest
        else:
            values += largest * copies
        if isinstance(layer, Downsample):
            height, breadth = height // 2, breadth // 2
        peak = max(peak, size * values)
    if encode:
        scores = min(rows * columns * config.codebook_size, SCORES_AT_ONCE)
        peak = max(peak, 4 * (scores + rows * columns * config.embed_dim))
    return math.ceil(held + peak + (0 if on_cpu else _CUDA_WORKSPACE))


def _live_values(layer: nn.Module, height: int, breadth: int, strip: int) -> float:
    """The most activations alive at once, for an input cut into strips of `strip` rows."""
    first = next(module for module in layer.modules() if isinstance(module, nn.Conv2d))
    row_in, row_out = first.in_channels * breadth, first.out_channels * breadth
    match layer:
        case Attention():  # input, norm, q, k, v and the result
            halo, kept, temporary = 0, 0.0, 5.0 * row_in
        case Residual():
            in_place = layer.nin_shortcut is None
            halo, kept = 4, (0 if in_place else row_out)
            temporary = row_out + max(row_in, row_out) + (in_place and strip < height) * row_out
        case Upsample():
            halo, kept, temporary = 2, 4 * row_out, 5 * row_out
        case Downsample():
            halo, kept, temporary = 2, row_out / 4, row_in + row_out / 4
        case Head():
            halo, kept, temporary = 2, row_out, row_in + row_out
        case _:
            halo, kept, temporary = 2, row_out, row_out
    if strip == height:
        return height * (row_in + temporary)
    return height * (row_in + kept) + (strip + halo) * temporary


def empty_cache(device: torch.device) -> None:
    """Returns the blocks that torch's allocator keeps for later."""
    (torch.mps if device.type == "mps" else torch.cuda).empty_cache()


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate on the device."""
    if device.type == "cuda":
        # Only what the driver has is really free: the allocator's spare bytes may be fragments.
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        share = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free, share - torch.cuda.memory_reserved(device))
    if device.type == "mps":
        # The memory is the host's. Beyond Metal's recommended share of it, macOS swaps.
        torch.mps.empty_cache()
        share = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
        return min(psutil.virtual_memory().available, share)
    return min([psutil.virtual_memory().available, *cgroup_room()])


def cgroup_room(root: Path = Path("/")) -> Iterator[int]:
    """The room under each limit of a container or a batch job, which kills with no error."""
    try:
        groups = [line.split(":", 2) for line in _lines(root / "proc/self/cgroup")]
    except OSError:
        return
    for _, controller, group in groups:
        if controller not in _CGROUPS:
            continue
        mount, limit, use = _CGROUPS[controller]
        own = Path(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / part for part in (own, *own.parents)):
            try:
                room = int(_lines(folder / limit)[0]) - int(_lines(folder / use)[0])
                counts = dict(line.split() for line in _lines(folder / "memory.stat"))
            except (OSError, ValueError):  # not mounted here, or the limit is "max"
                continue
            # The page cache counts as used, and gives way. After a download it is most of the use.
            pages = ("active_file", "inactive_file")
            yield room + sum(int(counts.get(f"total_{n}", counts.get(n, 0))) for n in pages)


def _lines(path: Path) -> list[str]:
    return path.read_text().splitlines()


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU allocator, MPS and cuDNN each say it with a plain RuntimeError."""
    signs = ("can't allocate memory", "not enough memory", "out of memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )
