"""What a test must do differently on Windows."""

import shutil
import sys
from pathlib import Path

import pytest
from safetensors.torch import load

needs_symlinks = pytest.mark.posix("symbolic links, for an ordinary user")
needs_ranks = pytest.mark.posix("NCCL, so tensor parallelism is refused")
needs_compiler = pytest.mark.skipif(
    sys.platform == "win32" and not shutil.which("cl"), reason="needs Microsoft's C++ compiler"
)


def set_home(monkeypatch, folder):
    monkeypatch.setenv("USERPROFILE" if sys.platform == "win32" else "HOME", str(folder))


def read_tensors(path):
    """`load_file` maps the file, and Windows cannot replace one that is mapped."""
    return load(path.read_bytes())


def link(name, target):
    """A second name for a file: a symbolic link, and on Windows a hard one."""
    path = Path(name)
    if sys.platform == "win32":
        path.hardlink_to(path.parent / target)
    else:
        path.symlink_to(target)
