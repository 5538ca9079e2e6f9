"""What Triton needs on the machine. It builds a small C extension before it can launch a kernel."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path


def toolchain_warning() -> str | None:
    """What is missing, what follows from that on a GPU, and the remedy. None if all is there."""
    missing, remedies = [], []
    if importlib.util.find_spec("triton") is None:
        missing.append("the triton package")
        remedies.append("install torch's CUDA build for Linux, which brings it")
    if chosen := os.environ.get("CC"):
        if not shutil.which(chosen):
            missing.append(f"the C compiler that CC names ({chosen})")
            remedies.append("correct or unset CC")
    elif not (shutil.which("gcc") or shutil.which("clang")):
        missing.append("a C compiler")
        remedies.append("install gcc (Debian and Ubuntu: apt install build-essential)")
    if not (Path(sysconfig.get_path("include", "posix_prefix")) / "Python.h").exists():
        package = "python{}.{}-dev".format(*sys.version_info)
        missing.append("Python.h")
        remedies.append(f"install Python's headers (Debian and Ubuntu: apt install {package})")
    if not missing:
        return None
    return (
        f"The GPU kernels need {' and '.join(missing)}, which this machine lacks. Without the "
        "kernels a picture takes several times as long, and in int8 or int4 it can take hours. "
        f"To use them, {', and '.join(remedies)}."
    )
