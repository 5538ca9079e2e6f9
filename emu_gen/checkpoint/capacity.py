"""How much memory a device has for us."""

from collections.abc import Iterator
from pathlib import Path

import torch

from emu_gen.checkpoint.footprint import start_bytes
from vq_decoder.memory import free_bytes

# The controller's folder, and its files for the limit and the use, in cgroup v2 and v1.
_CGROUPS = {
    "": ("", "memory.max", "memory.current"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
}


def available(device: torch.device) -> int:
    """What is free now, plus what the process took to start, since an estimate counts that too."""
    free = free_bytes(device)
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        share = int(total * torch.cuda.get_per_process_memory_fraction(device))
        free = min(free, share - torch.cuda.memory_allocated(device))
    else:
        free = min([free, *cgroup_room()])
    return max(free, 0) + start_bytes(device)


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


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "this machine"
