"""The null GPU: a stand-in for the CUDA driver, on which torch's CUDA build runs with no card.

The real allocator, Inductor, Triton and CUDA graphs all run on it, at full size. So it shows
crashes, recompiles, host syncs, launches, spills, fragmentation and peak memory. It cannot show any
value (every result is zero, so the trials pass for nothing), any time, cuDNN's workspace, or NCCL.

It runs torch 2.11 and 2.14. Another version may need more names in `no_ops.txt`.
"""

import ctypes
import os
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path
from unittest.mock import patch

from filelock import FileLock

HERE = Path(__file__).parent
BUILD = Path(sys.prefix) / "null-gpu"
LIBRARY = BUILD / "libcuda.so.1"


def environment(sm, mib):
    """The variables that give a new process a null card of this architecture and memory."""
    _build()
    # Its timings are made up, so what is compiled on it must stay out of the caches of real runs.
    caches = dict.fromkeys(("XDG_CACHE_HOME", "TRITON_HOME"), str(BUILD / f"cache-sm{sm}"))
    return caches | {
        "NULL_GPU_SM": str(sm),
        "NULL_GPU_MIB": str(mib),
        "LD_PRELOAD": str(LIBRARY),
        "LD_LIBRARY_PATH": str(BUILD),
        "TRITON_LIBCUDA_PATH": str(BUILD),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def _build():
    """With g++, and the CUDA headers that come with torch and Triton."""
    sources = HERE / "driver.cpp", HERE / "no_ops.txt"
    BUILD.mkdir(exist_ok=True)
    with FileLock(BUILD / "lock"):
        if LIBRARY.exists() and all(s.stat().st_mtime < LIBRARY.stat().st_mtime for s in sources):
            return
        no_ops = BUILD / "no_ops.cpp"
        names = sources[1].read_text().split()
        no_ops.write_text("".join(f'extern "C" int {name}() {{ return 0; }}\n' for name in names))
        packages = Path(sysconfig.get_path("purelib"))
        headers = packages / "nvidia/cu13/include", packages / "triton/backends/nvidia/include"
        flags = ["-O1", "-w", "-fPIC", "-shared", f"-Wl,-soname,{LIBRARY.name}"]
        flags += [f"-I{folder}" for folder in headers]
        subprocess.run(["g++", *flags, sources[0], no_ops, "-o", LIBRARY], check=True)
        for alias in ("libcuda.so", "libnvidia-ml.so.1"):
            (BUILD / alias).unlink(missing_ok=True)
            (BUILD / alias).symlink_to(LIBRARY.name)


def is_active():
    return "NULL_GPU_SM" in os.environ


def last_graph():
    """The names of the kernels in the CUDA graph that was captured last."""
    return _lines("null_gpu_last_graph")


def spilling_kernels():
    """Each Triton kernel, ours or the compiler's, that has been launched and spills registers."""
    return _lines("null_gpu_spilling")


def _lines(function):
    read = getattr(ctypes.CDLL(str(LIBRARY)), function)
    read.restype = ctypes.c_char_p
    return read().decode().splitlines()


def skip_reading_weights():
    """No copy to the null GPU looks at its source, so 68 GB of zeros need not be read. The host
    tensors are still allocated, and everything on the device happens as usual."""
    from emu_gen.checkpoint import reader

    patch.object(reader, "_fill", lambda target, *_: target).start()


def replace_cudnn():
    """Convolutions then allocate what cuDNN's would, but for its workspace. Keep the result."""
    import torch

    def convolution(x, weight, padding, stride, *_):
        layout = torch.contiguous_format
        for tensor in (x, weight):
            if tensor.is_contiguous(memory_format=torch.channels_last) > tensor.is_contiguous():
                layout = torch.channels_last
        x, weight = x.contiguous(memory_format=layout), weight.contiguous(memory_format=layout)
        sides = zip(x.shape[2:], weight.shape[2:], padding, stride, strict=True)
        size = [(side + 2 * pad - kernel) // step + 1 for side, kernel, pad, step in sides]
        shape = len(x), len(weight), *size
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns of every replaced kernel
        library.impl("cudnn_convolution", convolution, "CUDA")
    return library
