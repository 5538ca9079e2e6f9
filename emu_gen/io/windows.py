"""The rules that Windows has for files, and other systems do not."""

import contextlib
import errno
import os
import re
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

IS_WINDOWS = sys.platform == "win32"

# With any extension, and in any folder, these open a device.
_DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³])(?= *(\.|$))", re.I)
_FORBIDDEN = re.compile(r'[:*?"<>|\x01-\x1f]')
_MAX_PATH = 259
_IN_USE_SECONDS = 2.0

Value = TypeVar("Value")


def portable_name(name: str) -> str:
    """Adds `_` to a device's name, and after a final dot, which Windows would drop."""
    if device := _DEVICE.match(name):
        name = f"{device[0]}_{name[device.end() :]}"
    return f"{name}_" if name.endswith((".", " ")) else name


def check_path(path: Path) -> None:
    """Raises an OSError with the cause, where Windows would hang, or fail late and obscurely."""
    if not IS_WINDOWS or str(path).lower() == os.devnull or path.drive.startswith("\\\\.\\"):
        return
    for name in path.parts[bool(path.anchor) :]:
        if device := _DEVICE.match(name):
            raise OSError(errno.EINVAL, f"on Windows, {device[0]} is the name of a device")
        if forbidden := _FORBIDDEN.search(name):
            raise OSError(errno.EINVAL, f"a name on Windows cannot hold {forbidden[0]!r}")
    whole = os.path.abspath(path)  # noqa: PTH100 (it drops each `..`, as Windows does)
    if len(whole) > _MAX_PATH and not whole.startswith("\\\\?\\") and not _allows_long_paths():
        raise OSError(
            errno.ENAMETOOLONG,
            f"the path is too long: Windows allows {_MAX_PATH} characters, unless its setting "
            "LongPathsEnabled is on",
        )


@cache
def _allows_long_paths() -> bool:
    if sys.platform == "win32":
        import winreg

        name = r"SYSTEM\CurrentControlSet\Control\FileSystem"
        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, name) as key:
            return bool(winreg.QueryValueEx(key, "LongPathsEnabled")[0])
    return False


def when_free(action: Callable[[], Value]) -> Value:
    """Windows cannot rename or replace a file that is open, or open one that is being replaced.

    A virus scanner, a preview or another shard has it only for a moment, so this tries again.
    """
    if not IS_WINDOWS:
        return action()
    deadline = time.monotonic() + _IN_USE_SECONDS
    while True:
        try:
            return action()
        except PermissionError as error:
            if time.monotonic() > deadline:
                cause = "it is open in another program, or access is denied"
                raise PermissionError(errno.EACCES, cause, error.filename) from error
        time.sleep(0.05)
