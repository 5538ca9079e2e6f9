"""The folder that `convert` fills. It becomes a model only with its last file, `config.json`."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from emu_gen.checkpoint.identify import CONFIG_FILE
from emu_gen.checkpoint.source import nearest_existing, size_text, some
from emu_gen.errors import DoesNotFitError, InputError
from emu_gen.io.files import rename, write_whole, writing

UNFINISHED = "emu-gen-unfinished"  # all that `kill -9` leaves in the target. The next run clears it
_LOCK, _FILES = "lock", "files"  # all that we put in it


def check_empty(target: Path) -> None:
    with writing(target):
        if os.path.lexists(target) and not target.is_dir():
            raise InputError(f"{target} is not a folder. Give -o a new or empty one.")
        paths = [*target.iterdir()] if target.is_dir() else []
        paths += target.glob(f"{UNFINISHED}/*")
    ours = (UNFINISHED, f"{UNFINISHED}/{_LOCK}", f"{UNFINISHED}/{_FILES}")
    if names := sorted({path.relative_to(target).as_posix() for path in paths} - {*ours}):
        raise InputError(f"{target} is not empty ({some(names)}). Give -o a new or empty folder.")


def check_apart(target: Path, inputs: Iterable[Path]) -> None:
    """Refuses a target inside one of the inputs, and an input that `filling` would remove."""
    for path in inputs:
        if target.resolve().is_relative_to(path.resolve()):
            raise InputError(f"{target} is inside the source, {path}. Give -o a folder elsewhere.")
        if path.resolve().is_relative_to((target / UNFINISHED).resolve()):
            raise InputError(f"{target} holds the input {path}. Give -o a new or empty folder.")


def check_space(target: Path, needed: int, download: int, cache: Path) -> None:
    """`download` bytes are still to arrive in `cache`, which may be on the same disk."""
    here = nearest_existing(target)
    shared = download if nearest_existing(cache).stat().st_dev == here.stat().st_dev else 0
    if (free := shutil.disk_usage(here).free) < needed + shared:
        also = f" and the download {size_text(shared)}" if shared else ""
        raise DoesNotFitError(
            f"{target} needs {size_text(needed)}{also}, and its disk has {size_text(free)} free. "
            "Free some space, or give -o a folder on another disk."
        )


@contextlib.contextmanager
def filling(target: Path, config: bytes) -> Iterator[Path]:
    """Yields a folder whose content moves into `target` at the end. A failure leaves nothing."""
    staging, is_new = target / UNFINISHED, not target.exists()
    lock = FileLock(staging / _LOCK, timeout=0)
    with writing(target):
        staging.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"another convert is writing {target}. Let it finish.") from None
    made, moved = staging / _FILES, []
    try:
        check_empty(target)  # now that no other run can fill it
        with writing(target):
            shutil.rmtree(made, ignore_errors=True)
            made.mkdir()
        yield made
        with writing(target):
            for file in filter(Path.is_file, made.rglob("*")):
                with file.open("r+b") as stream:  # or a power cut could keep the config alone
                    os.fsync(stream.fileno())
            for path in list(made.iterdir()):
                rename(path, target / path.name)
                moved.append(target / path.name)
        write_whole(target / CONFIG_FILE, config)
        moved.clear()
    finally:
        for path in moved:
            rename(path, made / path.name)
        shutil.rmtree(made, ignore_errors=True)
        lock.release()
        shutil.rmtree(staging, ignore_errors=True)
        if is_new:
            with contextlib.suppress(OSError):  # it holds the model
                target.rmdir()
