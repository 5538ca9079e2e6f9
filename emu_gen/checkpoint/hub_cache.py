"""A repository in the Hugging Face cache: its snapshots, and the checks of its files. No torch."""

import contextlib
import hashlib
import shutil
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name

from emu_gen.checkpoint.source import nearest_existing, size_text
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
        # `huggingface_hub` puts a file in the cache before we can hash it. Until its hash has
        # passed, a marker here has the expected SHA-256 as its name, and the file's path in it.
        self._unverified = self._folder / "emu-gen-unverified"
        # Without symbolic links, as on Windows, there are no blobs for commits to share. The marker
        # then moves here, or a new README on the hub would cost the whole download again.
        self._verified = self._folder / "emu-gen-verified"

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def copies(self, path: Path, sha256: str | None) -> list[Path]:
        """A large file that another commit shares is found by its checksum."""
        shared = (
            [self._folder / "blobs" / sha256, self._marked(self._verified / sha256)]
            if sha256
            else []
        )
        return [one for one in (path, *shared) if one.is_file()]

    def link_shared(self, path: Path, sha256: str) -> None:
        """Makes `path` a hard link to another commit's file, where there is no blob to link to."""
        marker = self._verified / sha256
        if self.copies(path, sha256) == [earlier := self._marked(marker)] and earlier != path:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                path.hardlink_to(earlier)
            except OSError:  # The disk has no hard links either, so the file is downloaded.
                marker.unlink(missing_ok=True)

    def _marked(self, marker: Path) -> Path:
        return self._folder / (_read_text(marker) or "")

    def discard(self, path: Path, sha256: str | None) -> None:
        for copy in self.copies(path, sha256):
            copy.resolve().unlink(missing_ok=True)
            copy.unlink(missing_ok=True)

    def mark_unverified(self, path: Path, sha256: str) -> None:
        self._unverified.mkdir(parents=True, exist_ok=True)
        (self._unverified / sha256).write_text(path.relative_to(self._folder).as_posix(), "utf-8")

    def discard_corrupt(self) -> list[Path]:
        """Hashes each unverified file that has arrived. Removes and returns those that fail."""
        corrupt = []
        for marker in self._unverified.glob("[0-9a-f]" * 64):
            path = self._marked(marker)
            if not (copies := self.copies(path, marker.name)):
                continue  # Another process may be downloading it.
            with copies[0].open("rb") as stream:
                found = hashlib.file_digest(stream, "sha256").hexdigest()
            if found == marker.name:
                with contextlib.suppress(OSError):  # A shared cache may be read-only.
                    if copies[0] == path and not path.is_symlink():
                        self._verified.mkdir(exist_ok=True)
                        marker.replace(self._verified / marker.name)
                    else:
                        marker.unlink()
            else:
                self.discard(path, marker.name)
                corrupt.append(path)
        return corrupt

    def recorded_commit(self) -> str:
        """The commit that `refs/` gives for the revision, or else the revision itself."""
        return _read_text(self._ref) or self.revision

    def find_snapshot(self) -> Path | None:
        """The snapshot to use offline.

        Earlier releases of emu-gen wrote no `refs/main`, and other programs move it to a commit
        of which they fetch only a config. In both cases `main` is the snapshot with the most
        weight files, among those that no other branch or tag names.
        """
        recorded = self.snapshot(self.recorded_commit())
        if self.revision != MAIN or _weights(recorded):
            return recorded if recorded.is_dir() else None
        named = {_read_text(ref) for ref in (self._folder / "refs").rglob("*")} - {recorded.name}
        return max(
            (one for one in (self._folder / "snapshots").glob("*/") if one.name not in named),
            key=lambda one: (len(_weights(one)), one == recorded, one.stat().st_mtime),
            default=None,
        )

    def weight_bytes(self) -> int:
        """Of the weight files that have arrived."""
        snapshot = self.find_snapshot()
        return sum(path.stat().st_size for path in _weights(snapshot)) if snapshot else 0

    def record(self, commit: str, has_weights: bool) -> None:
        """Points the revision at `commit`, unless that would hide a snapshot that works offline."""
        if commit == self.recorded_commit():
            return
        if has_weights or self.find_snapshot() in (None, self.snapshot(commit)):
            with contextlib.suppress(EmuError):  # a shared cache may be read-only
                write_whole(self._ref, commit.encode())


def _read_text(path: Path) -> str | None:
    try:
        return path.read_text("utf-8").strip()
    except OSError:
        return None


def _weights(snapshot: Path) -> list[Path]:
    return [one for one in snapshot.rglob("*") if one.suffix in WEIGHT_ENDINGS and one.is_file()]


def check_cache_space(name: str, needed: int, cache: Path) -> None:
    free = shutil.disk_usage(nearest_existing(cache)).free
    if free < needed + min(needed, _SPARE_DISK):
        raise DoesNotFitError(
            f"{name} needs {size_text(needed)} more of disk, and {cache} has {size_text(free)} "
            "free. Make room, or set HF_HOME to a folder on a larger disk."
        )
