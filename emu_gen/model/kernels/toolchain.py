"""What Triton needs on the machine. It builds a small C extension before it can launch a kernel."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

_DISTRIBUTIONS = ("triton", "triton-windows", "triton-rocm")


def triton_version() -> str | None:
    found = (one for name in _DISTRIBUTIONS for one in metadata.distributions(name=name))
    return next((one.version for one in found), None)


def toolchain_warning() -> str | None:
    """What is missing, what follows from that on a GPU, and the remedy. None if all is there."""
    missing: dict[str, str] = {}  # with the remedy for each
    on_windows = sys.platform == "win32"
    if importlib.util.find_spec("triton") is None:
        missing["the triton package"] = (
            "`pip install triton-windows`, in the version that its page gives for your torch"
            if on_windows
            else "install torch's CUDA or ROCm build with pip, which brings it"
        )
    if chosen := os.environ.get("CC"):
        if not shutil.which(chosen):
            missing[f"the C compiler that CC names ({chosen})"] = "correct or unset CC"
    elif not (on_windows or shutil.which("gcc") or shutil.which("clang")):  # triton-windows has one
        missing["a C compiler"] = "install gcc (Debian and Ubuntu: apt install build-essential)"
    version = "{}.{}".format(*sys.version_info)
    if on_windows:  # An embedded Python, such as that of ComfyUI's portable build, lacks these.
        home = Path(sys.base_prefix)
        if not ((home / "include" / "Python.h").exists() and (home / "libs").is_dir()):
            remedy = f"copy those of a full Python {version} into {home}"
            missing["Python's folders include and libs"] = remedy
    elif not (Path(sysconfig.get_path("include", "posix_prefix")) / "Python.h").exists():
        remedy = f"install Python's headers (Debian and Ubuntu: apt install python{version}-dev)"
        missing["Python.h"] = remedy
    if not missing:
        return None
    return (
        f"The GPU kernels need {' and '.join(missing)}, which this machine lacks. Without the "
        "kernels a picture takes several times as long, and in int8 or int4 it can take hours. "
        f"To use them, {', and '.join(missing.values())}."
    )
