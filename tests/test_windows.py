"""Windows' rules for files, streams and shells. Other systems pretend to have them, if they can."""

import errno
import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from emu_gen.checkpoint.source import nearest_existing
from emu_gen.cli import stdio, streams
from emu_gen.errors import InputError, OptionError
from emu_gen.io import files, signals, windows
from emu_gen.io.terminal import shell_words
from emu_gen.model import placement
from emu_gen.options import ModelOptions
from vq_decoder.compiling import cache_home

only_there = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
WORDS = [r"C:\my models\\"[:-1], 'a "red" fox & 狐', "", "a,b", r"x\"y", r"D:\a\b.png", "--n=2"]


@pytest.fixture(autouse=True)
def _as_on_windows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(windows, "IS_WINDOWS", True)
    monkeypatch.setattr(windows, "_allows_long_paths", lambda: False)
    monkeypatch.setattr(windows, "_IN_USE_SECONDS", 0.1)


def test_only_the_names_that_windows_cannot_hold_are_changed():
    changed = {"con": "con_", "NUL.png": "NUL_.png", "com1.a.png": "com1_.a.png", "a.": "a._"}
    changed |= {"aux .png": "aux_ .png", "lpt²": "lpt²_", "conin$.txt": "conin$_.txt"}
    kept = ["cone.png", "con_1.png", "com10.png", "icon.png", "a..png", *changed.values()]
    assert {name: windows.portable_name(name) for name in changed} == changed
    assert list(map(windows.portable_name, kept)) == kept


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("con.png", "con is the name of a device"),
        ("COM1/a.png", "COM1 is the name of a device"),
        ("16:9.png", "cannot hold ':'"),
        ("why?.png", r"cannot hold '\?'"),
        ("deep/" * 60 + "a.png", "LongPathsEnabled"),
    ],
    ids=range(5),
)
def test_a_path_that_would_hang_or_fail_late_is_refused(name, cause):
    for use in (files.check_writable, files.read_bytes, lambda path: files.write_whole(path, b"")):
        with pytest.raises(InputError, match=cause):
            use(Path(name))
    assert not list(Path().iterdir())


def test_a_long_path_works_where_the_system_allows_it(monkeypatch):
    monkeypatch.setattr(windows, "_allows_long_paths", lambda: True)
    windows.check_path(Path("deep/" * 60))


def test_the_null_device_takes_output():
    files.check_writable(Path(os.devnull))
    files.write_whole(Path(os.devnull), b"data")
    assert not list(Path().iterdir())


def test_a_file_that_a_scanner_holds_for_a_moment_is_replaced(monkeypatch):
    faults, replace = [PermissionError(errno.EACCES, "in use")], Path.replace

    def held(source, target):
        if faults:
            raise faults.pop()
        replace(source, target)

    monkeypatch.setattr(Path, "replace", held)
    files.write_whole(Path("a.png"), b"new")
    assert (faults, Path("a.png").read_bytes()) == ([], b"new")


@only_there
def test_a_file_that_stays_open_is_refused_before_the_work_and_kept():
    (path := Path("a.png")).write_bytes(b"old")
    with path.open("rb"):
        for use in (files.check_writable, lambda path: files.write_whole(path, b"new")):
            with pytest.raises(InputError, match="open in another program"):
                use(path)
    files.check_writable(path)
    assert (list(Path().iterdir()), path.read_bytes()) == ([path], b"old")


@only_there
def test_a_missing_drive_is_named():
    drive = next(f"{letter}:\\" for letter in "QRSTUV" if not os.path.lexists(f"{letter}:\\"))
    for use in (files.check_writable, nearest_existing):
        with pytest.raises(InputError, match="no such drive"):
            use(Path(drive, "out", "a.png"))


@only_there
def test_a_final_backslash_names_a_folder():
    assert streams.names_a_folder("v1.x\\")


def test_wildcards_are_expanded():
    for name in ("a[1].png", "a10.png", "a2.png", "a.txt"):
        Path(name).touch()
    assert [one.name for one in files.expand(Path("a*.png"))] == ["a2.png", "a10.png", "a[1].png"]
    assert files.expand(Path("a[?].png")) == [Path("a[1].png")]
    with pytest.raises(InputError, match="no file matches"):
        files.expand(Path("*.jpg"))


@pytest.mark.parametrize("path", [r"C:\loras\2", "d:/my style", r"\\host\share\1e3"])
def test_a_drive_letter_is_not_taken_for_an_adapter_with_a_scale(path):
    assert ModelOptions(lora=[path, f"{path}:0.5"]).lora == ((path, 1), (path, 0.5))


def test_a_pipe_gets_utf_8_and_line_feeds(monkeypatch):
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", newline="\r\n")
    print("狐.png", file=stdio.Output(pipe), flush=True)
    assert pipe.buffer.getvalue() == "狐.png\n".encode()


def test_a_reader_that_has_left_is_a_broken_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe:
        print("a.png", file=(output := stdio.Output(pipe)), flush=True)
    assert isinstance(output.error, BrokenPipeError)


def test_suggested_commands_have_each_shells_quotes(monkeypatch):
    assert shell_words(*WORDS) == (
        r'"C:\my models\\" "a ""red"" fox & 狐" "" "a,b" "x\\""y" D:\a\b.png --n=2'
    )
    monkeypatch.setattr(windows, "IS_WINDOWS", False)
    assert shell_words("Made by", "a,b", "$x") == "'Made by' a,b '$x'"


@only_there
def test_a_suggested_command_survives_the_shell():
    line = shell_words(sys.executable, "-c", "import sys; print(ascii(sys.argv[1:]))", *WORDS)
    assert subprocess.check_output(line, shell=True, text=True).strip() == ascii(WORDS)


@only_there
def test_ctrl_break_stops_a_command_once_its_files_are_whole():
    done = []
    with (
        signals.sigterm_as_interrupt() as stop,
        pytest.raises(KeyboardInterrupt),
        signals.deferring_interrupts(),
    ):
        signal.raise_signal(signal.SIGBREAK)
        done.append("saved")
    assert (done, stop.exit_code) == (["saved"], 143)


@only_there
def test_the_cache_is_in_the_local_application_data(monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache_home() == Path(os.environ["LOCALAPPDATA"], "emu-gen", "Cache")


def test_tensor_parallelism_is_refused_before_anything_is_fetched(monkeypatch):
    monkeypatch.setattr(placement, "IS_WINDOWS", True)
    with pytest.raises(OptionError, match="no NCCL on Windows"):
        placement.place(ModelOptions(device="cpu", tensor_parallel=2))
