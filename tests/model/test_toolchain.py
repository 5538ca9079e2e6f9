import importlib.util
import shutil
import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch

from emu_gen.cli.main import main
from emu_gen.model.kernels import toolchain
from emu_gen.model.kernels.toolchain import toolchain_warning


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """A folder that is all of the PATH and of Python's headers, with everything in it."""
    (tmp_path / "gcc").touch(0o755)
    (tmp_path / "Python.h").touch()
    find = importlib.util.find_spec
    monkeypatch.delenv("CC", raising=False)
    system = SimpleNamespace(platform="linux", base_prefix=tmp_path, version_info=sys.version_info)
    monkeypatch.setattr(toolchain, "sys", system)
    monkeypatch.setattr(shutil, "which", lambda name: (tmp_path / name).exists())
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    monkeypatch.setattr(importlib.util, "find_spec", lambda n, *a: n == "triton" or find(n, *a))
    return tmp_path


def test_gcc_clang_or_the_compiler_in_cc_will_do(tools, monkeypatch):
    assert toolchain_warning() is None
    (tools / "gcc").rename(tools / "clang")
    assert toolchain_warning() is None
    monkeypatch.setenv("CC", "icx")
    assert "correct or unset CC" in toolchain_warning()
    (tools / "clang").rename(tools / "icx")
    assert toolchain_warning() is None


def test_each_missing_part_is_named_with_its_remedy(tools, monkeypatch):
    (tools / "Python.h").unlink()
    assert "need Python.h, which" in toolchain_warning() and "-dev)" in toolchain_warning()
    (tools / "gcc").unlink()
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    for words in ("triton package and a C compiler and Python.h", "build-essential", "ROCm build"):
        assert words in toolchain_warning()


def test_windows_needs_its_own_triton_and_no_compiler(tools, monkeypatch):
    toolchain.sys.platform = "win32"
    (tools / "gcc").unlink()
    assert "need Python's folders include and libs, which" in toolchain_warning()
    for folder in ("include", "libs"):
        (tools / folder).mkdir()
    (tools / "Python.h").rename(tools / "include" / "Python.h")
    assert toolchain_warning() is None
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    assert "pip install triton-windows" in toolchain_warning()


@pytest.mark.parametrize("command", [["check"], ["generate", "a fox"]])
def test_a_gpu_user_is_told_before_the_model_is_looked_for(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr("emu_gen.model.placement._own_device", lambda *_: torch.device("cuda", 0))
    assert main([*command, "--model", str(tmp_path / "absent"), "--dtype", "bfloat16"]) == 2
    assert capsys.readouterr().err.count("no-such-compiler") == 1


def test_a_cpu_user_is_not_told(tiny, monkeypatch, capsys):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert main(["check", "--model", str(tiny), "--device", "cpu"]) == 0
    assert "compiler" not in capsys.readouterr().err
