"""Models on the Hugging Face hub, kept in its usual cache. Loads no torch."""

import logging
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from emu_gen.checkpoint import download
from emu_gen.checkpoint.source import Source, size_text
from emu_gen.errors import CheckpointError, DoesNotFitError, EmuError

log = logging.getLogger("emu_gen")

_LISTING_TIMEOUT = 15  # seconds, after which the cache stands in
_SPARE_DISK = 100 * 2**20
_SHA256 = re.compile(r"[0-9a-f]{64}")


class Listed(NamedTuple):
    size: int
    sha256: str | None  # of a large file. It is also the file's name among the cache's blobs


Listing = dict[str, Listed | None]  # None: the list did not say, and the file has to be asked for


def _storage(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"))


class HubSource(Source):
    """One commit of a repository, or a folder in it. `folder` is its place in the cache."""

    def __init__(self, repository: str, commit: str, listing: Listing, prefix: str = "") -> None:
        super().__init__(_storage(repository) / "snapshots" / commit / prefix, repository)
        self._commit, self._listing, self._prefix = commit, listing, prefix
        inside = [name.removeprefix(prefix) for name in listing if name.startswith(prefix)]
        self.files = [name for name in inside if "/" not in name]

    def size(self, file: str) -> int:
        return self._listed(file).size

    def _listed(self, file: str) -> Listed:
        """Mirrors list no sizes, and the hub hides the checksums of a gated model."""
        if (listed := self._listing[self._prefix + file]) is None:
            with _explained(self.name):
                found = huggingface_hub.get_hf_file_metadata(self._url(file))
            if found.size is None:
                raise EmuError(f"{self.where(file)}: the hub gives no size. Check HF_ENDPOINT.")
            sha256 = found.etag if _SHA256.fullmatch(found.etag or "") else None
            listed = self._listing[self._prefix + file] = Listed(found.size, sha256)
        return listed

    def where(self, file: str = "") -> str:
        return f"{self.name}/{self._prefix}{file}".rstrip("/")

    def inner(self, name: str) -> Source | None:
        inner = HubSource(self.name, self._commit, self._listing, f"{self._prefix}{name}/")
        return inner if inner.files else None

    def remedy(self) -> str:
        return "The repository is incomplete."

    def absent(self, files: Collection[str]) -> dict[str, int]:
        return {
            file: max(1, self.size(file) - (job.done() if (job := self._job(file)) else 0))
            for file in files
            if self._on_disk(file) is None
        }

    def read_start(self, file: str, count: int) -> bytes:
        if path := self._on_disk(file):
            return Source(path.parent).read_start(path.name, count)
        with _explained(self.name):
            return download.read_start(self._url(file), min(count, self.size(file)))

    def fetch(self, files: Collection[str]) -> Path:
        if absent := self.absent(files):
            check_cache_space(self.name, sum(absent.values()))
        with _explained(self.name):
            for file in absent:
                if (cut_off := self.folder / file).exists():  # the client would trust it
                    cut_off.resolve().unlink()
                    cut_off.unlink(missing_ok=True)
            download.fetch(self.name, [job for file in absent if (job := self._job(file))])
            for file in files:
                if not (self.folder / file).exists():
                    # Downloads a small file. A large one is here by now, and only gets its link.
                    name = self._prefix + file
                    huggingface_hub.hf_hub_download(self.name, name, revision=self._commit)
        return self.folder

    def _url(self, file: str) -> str:
        return huggingface_hub.hf_hub_url(self.name, self._prefix + file, revision=self._commit)

    def _job(self, file: str) -> download.Job | None:
        size, sha256 = self._listed(file)
        if sha256 is None:
            return None
        return download.Job(self._url(file), _storage(self.name) / "blobs" / sha256, size, sha256)

    def _is_whole(self, file: str, path: Path) -> bool:
        return path.is_file() and path.stat().st_size == self.size(file)

    def _on_disk(self, file: str) -> Path | None:
        """A commit that changes only the README finds the weights among the blobs."""
        places = [self.folder / file, *([job.target] if (job := self._job(file)) else [])]
        return next((path for path in places if self._is_whole(file, path)), None)


class CachedSource(Source):
    """What the cache holds of a repository, when the hub cannot be asked."""

    def __init__(self, folder: Path, name: str, cause: str, shown: str | None = None) -> None:
        super().__init__(folder, name)
        self._cause, self._shown = cause, shown or name

    def where(self, file: str = "") -> str:
        return f"{self._shown}/{file}".rstrip("/")

    def inner(self, name: str) -> Source | None:
        inner = CachedSource(self.folder / name, self.name, self._cause, self.where(name))
        return inner if inner.folder.is_dir() else None

    def remedy(self) -> str:
        return f"The cached copy is incomplete, and {self._cause}."


def open_repository(repository: str) -> Source:
    try:
        info = huggingface_hub.HfApi().model_info(
            repository, files_metadata=True, timeout=_LISTING_TIMEOUT
        )
        if not (info.sha and info.sha.isalnum() and info.siblings):
            raise ValueError("it lists no files")
    except (errors.HTTPError, OSError, ValueError, KeyError, TypeError) as error:
        # The last three come from a proxy or a login page that answers in the hub's place.
        snapshots = _snapshots(repository)
        if not snapshots:
            remedy = _remedy(error, repository)
            raise CheckpointError(f"{repository}: {_cause(error)}. {remedy}") from error
        if not isinstance(error, errors.OfflineModeIsEnabled):
            log.warning("%s: %s. Using the cached copy.", repository, _cause(error))
        return CachedSource(snapshots[0], repository, _cause(error))
    listing: Listing = {}
    for one in info.siblings:
        sha256 = one.lfs.sha256 if one.lfs else None
        is_hidden = sha256 is not None and not _SHA256.fullmatch(sha256)
        listing[one.rfilename] = None if one.size is None or is_hidden else Listed(one.size, sha256)
    return HubSource(repository, info.sha, listing)


def _snapshots(repository: str) -> list[Path]:
    """The fullest first, then the newest: a check of a new commit fetches only its configs."""

    def rank(snapshot: Path) -> tuple[int, float]:
        files = [path for path in snapshot.rglob("*") if path.is_file()]
        return sum(p.suffix in (".safetensors", ".ckpt") for p in files), snapshot.stat().st_mtime

    return sorted((_storage(repository) / "snapshots").glob("*/"), key=rank, reverse=True)


def cached_file(repository: str, file: str) -> Path | None:
    """Never uses the network."""
    paths = (snapshot / file for snapshot in _snapshots(repository))
    return next((path for path in paths if path.is_file()), None)


def check_cache_space(name: str, needed: int) -> None:
    cache = Path(constants.HF_HUB_CACHE).absolute()
    free = shutil.disk_usage(next(one for one in (cache, *cache.parents) if one.exists())).free
    if free < needed + min(needed, _SPARE_DISK):
        raise DoesNotFitError(
            f"{name} needs {size_text(needed)} more of disk, and {cache} has {size_text(free)} "
            "free. Make room, or set HF_HOME to a folder on a larger disk."
        )


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except (errors.HTTPError, OSError) as error:
        if download.status_of(error) in (401, 403, 404):
            remedy = _remedy(error, repository)
            raise CheckpointError(f"{repository}: {_cause(error)}. {remedy}") from error
        if isinstance(error, OSError) and error.strerror:
            raise EmuError(
                f"{repository}: cannot write to {constants.HF_HUB_CACHE}: {error.strerror}. Set "
                "HF_HOME to another folder."
            ) from error
        raise EmuError(
            f"{repository}: the download broke off: {_cause(error)}. Run the command again, and "
            "it goes on from there."
        ) from error


def _cause(error: BaseException) -> str:
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE keeps the hub from being asked"
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "no such folder, and no such public model on the hub"
    if status := download.status_of(error):
        return f"the hub answers with HTTP status {status}"
    detail = str(error).partition("\n")[0][:120] or type(error).__name__
    return f"the hub cannot be reached ({detail})"


def _remedy(error: BaseException, repository: str) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"Accept its terms at {constants.ENDPOINT}/{repository}, then run `hf auth login`."
    if isinstance(error, errors.RepositoryNotFoundError) or download.status_of(error) in (
        401,
        403,
        404,
    ):
        return "Check the name, or run `hf auth login` if the model is private."
    return "It is not in the cache. Go online, give a folder, or try --model demo."
