"""Finding a repository in the Hugging Face cache without the network. Loads no torch."""

import contextlib
import shutil
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name

from emu_gen.checkpoint.source import size_text
from emu_gen.errors import DoesNotFitError, EmuError
from emu_gen.io import values
from emu_gen.io.files import write_whole

MAIN = "main"
WEIGHT_ENDINGS = (".safetensors", ".ckpt")
_SPARE_DISK = 100 * 2**20


class RepositoryCache:
    """The cache's folder for one repository. `revision` is a branch, a tag or a commit."""

    def __init__(self, repository: str, revision: str | None, cache_dir: str | None) -> None:
        self.repository, self.revision = repository, revision or MAIN
        self.root = values.path(cache_dir or constants.HF_HUB_CACHE).absolute()
        self._folder = self.root / repo_folder_name(repo_id=repository, repo_type="model")
        self._ref = self._folder / "refs" / self.revision

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def blob(self, sha256: str) -> Path:
        return self._folder / "blobs" / sha256

    def recorded_commit(self) -> str:
        """The commit that `refs/` gives for the revision, or else the revision itself."""
        return _read_ref(self._ref) or self.revision

    def find_snapshot(self) -> Path | None:
        """The snapshot to use offline.

        Earlier releases of emu-gen wrote no `refs/main`, and other programs move it to a commit
        of which they fetch only a config. In both cases `main` is the snapshot with the most
        weight files, among those that no other branch or tag names.
        """
        recorded = self.snapshot(self.recorded_commit())
        if self.revision != MAIN or _count_weights(recorded):
            return recorded if recorded.is_dir() else None
        named = {_read_ref(ref) for ref in (self._folder / "refs").rglob("*")} - {recorded.name}
        return max(
            (one for one in (self._folder / "snapshots").glob("*/") if one.name not in named),
            key=lambda one: (_count_weights(one), one == recorded, one.stat().st_mtime),
            default=None,
        )

    def record(self, commit: str, has_weights: bool) -> None:
        """Points the revision at `commit`, unless that would hide a snapshot that works offline."""
        if commit == self.recorded_commit():
            return
        if has_weights or self.find_snapshot() in (None, self.snapshot(commit)):
            with contextlib.suppress(EmuError):  # a shared cache may be read-only
                write_whole(self._ref, commit.encode())


def _read_ref(path: Path) -> str | None:
    try:
        return path.read_text().strip()
    except OSError:
        return None


def _count_weights(snapshot: Path) -> int:
    return sum(path.suffix in WEIGHT_ENDINGS and path.is_file() for path in snapshot.rglob("*"))


def check_cache_space(name: str, needed: int, cache: Path) -> None:
    free = shutil.disk_usage(next(one for one in (cache, *cache.parents) if one.exists())).free
    if free < needed + min(needed, _SPARE_DISK):
        raise DoesNotFitError(
            f"{name} needs {size_text(needed)} more of disk, and {cache} has {size_text(free)} "
            "free. Make room, or set HF_HOME to a folder on a larger disk."
        )
