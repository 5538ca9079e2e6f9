"""Models on the Hugging Face hub. `huggingface_hub` does the downloading. Loads no torch."""

import logging
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants, errors, utils

from emu_gen.checkpoint.hub_cache import MAIN, WEIGHT_ENDINGS, RepositoryCache, check_cache_space
from emu_gen.checkpoint.source import ModelSource, size_text
from emu_gen.errors import CheckpointError, EmuError
from emu_gen.io.progress import ProgressBar
from emu_gen.messages import Message
from emu_gen.options import ModelOptions

log = logging.getLogger("emu_gen")
# It warns of duplicate files, and `RepositoryCache.link_shared` avoids those.
warnings.filterwarnings("ignore", "`huggingface_hub` cache-system uses symlinks")

_LISTING_TIMEOUT = 15  # seconds, after which the cached copy is used
_SHA256 = re.compile(r"[0-9a-f]{64}")

Token = str | bool | None


class RemoteFile(NamedTuple):
    size: int
    sha256: str | None  # only large files have one


class Listing(NamedTuple):
    commit: str
    files: dict[str, RemoteFile | None]  # None: the listing omits the size or the checksum


class HubSource(ModelSource):
    """One commit of a repository, or a folder in it. `folder` is its place in the cache."""

    def __init__(
        self, cache: RepositoryCache, listing: Listing, token: Token, prefix: str = ""
    ) -> None:
        super().__init__(cache.snapshot(listing.commit) / prefix, cache.repository)
        self.download_folder = cache.root
        self._cache, self._listing, self._token, self._prefix = cache, listing, token, prefix
        inside = [name.removeprefix(prefix) for name in listing.files if name.startswith(prefix)]
        self.files = [name for name in inside if "/" not in name]

    def where(self, file: str = "") -> str:
        return f"{self.name}/{self._prefix}{file}".rstrip("/")

    def size(self, file: str) -> int:
        return self._remote(file).size

    def inner(self, name: str) -> ModelSource | None:
        inner = HubSource(self._cache, self._listing, self._token, f"{self._prefix}{name}/")
        return inner if inner.files else None

    def remedy(self) -> str:
        return "The repository is incomplete."

    def absent(self, files: Collection[str]) -> dict[str, int]:
        return {file: self.size(file) for file in files if self._whole_copy(file) is None}

    def read_start(self, file: str, count: int) -> bytes:
        if path := self._whole_copy(file):
            return ModelSource(path.parent).read_start(path.name, count)
        if not (count := min(count, self.size(file))):
            return b""
        headers = utils.build_hf_headers(token=self._token)
        headers |= {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
        start, timeout = bytearray(), constants.HF_HUB_DOWNLOAD_TIMEOUT
        with (
            _as_our_errors(self._cache),
            utils.http_stream_backoff(
                "GET", self._url(file), headers=headers, timeout=timeout
            ) as response,
        ):
            utils.hf_raise_for_status(response)
            for chunk in response.iter_bytes():
                start += chunk
                if len(start) >= count:  # a server that ignores ranges would send the whole file
                    break
        return bytes(start[:count])

    def fetch(self, files: Collection[str]) -> Path:
        """Files come one at a time, on this thread, so that Ctrl-C stops the download at once."""
        has_weights = any(file.endswith(WEIGHT_ENDINGS) for file in files)
        with _as_our_errors(self._cache):
            for file in files:
                if sha256 := self._remote(file).sha256:
                    self._cache.link_shared(self.folder / file, sha256)
        if needed := sum(self.absent(files).values()):
            root = self._cache.root
            check_cache_space(self.name, needed, root)
            if has_weights:
                log.info("Downloading %s of %s to %s", size_text(needed), self.name, root)
        with _as_our_errors(self._cache):
            for file in files:
                if self.absent([file]):  # Another process may have fetched it by now.
                    path, sha256 = self.folder / file, self._remote(file).sha256
                    self._cache.discard(path, sha256)  # The library would trust a cut-off copy.
                    if sha256:  # Over plain HTTP the library checks only the size.
                        self._cache.mark_unverified(path, sha256)
                # For a file that is in the cache already, this makes at most a link.
                huggingface_hub.hf_hub_download(
                    self.name,
                    self._prefix + file,
                    revision=self._listing.commit,
                    cache_dir=self._cache.root,
                    token=self._token,
                    tqdm_class=None if utils.are_progress_bars_disabled() else ProgressBar,
                )
                if corrupt := self._cache.discard_corrupt():
                    raise EmuError(
                        f"{self.where(corrupt[0].name)} arrived with the wrong checksum. Run the "
                        "command again."
                    )
        self._cache.record(self._listing.commit, has_weights and not self._prefix)
        return self.folder

    def _url(self, file: str) -> str:
        name, commit = self._prefix + file, self._listing.commit
        return huggingface_hub.hf_hub_url(self.name, name, revision=commit)

    def _remote(self, file: str) -> RemoteFile:
        """Mirrors list no sizes, and the hub hides the checksums of a gated model."""
        if (remote := self._listing.files[self._prefix + file]) is None:
            with _as_our_errors(self._cache):
                found = huggingface_hub.get_hf_file_metadata(
                    self._url(file),
                    token=self._token,
                    timeout=constants.HF_HUB_ETAG_TIMEOUT,
                    retry_on_errors=True,
                )
            if found.size is None:
                raise EmuError(f"{self.where(file)}: the hub gives no size. Check HF_ENDPOINT.")
            sha256 = found.etag if _SHA256.fullmatch(found.etag or "") else None
            remote = self._listing.files[self._prefix + file] = RemoteFile(found.size, sha256)
        return remote

    def _whole_copy(self, file: str) -> Path | None:
        size, sha256 = self._remote(file)
        copies = self._cache.copies(self.folder / file, sha256)
        return copies[0] if copies and copies[0].stat().st_size == size else None


class CachedSource(ModelSource):
    """A snapshot in the cache, used without the hub. `cause` says why the hub is not used."""

    def __init__(self, folder: Path, name: str, cause: str, shown: str | None = None) -> None:
        super().__init__(folder, name)
        self._cause, self._shown = cause, shown or name

    def where(self, file: str = "") -> str:
        return f"{self._shown}/{file}".rstrip("/")

    def inner(self, name: str) -> ModelSource | None:
        inner = CachedSource(self.folder / name, self.name, self._cause, self.where(name))
        return inner if inner.folder.is_dir() else None

    def remedy(self) -> str:
        return f"The cached copy is incomplete, and {self._cause}."


def open_repository(
    repository: str, revision: str | None, options: ModelOptions, offline_remedy: Message
) -> ModelSource:
    """From the hub if it answers, or else from the cache."""
    cache = RepositoryCache(repository, revision, options.cache_dir)
    with _as_our_errors(cache):
        for path in cache.discard_corrupt():  # left by a run that was stopped while hashing
            log.warning("%s/%s had the wrong checksum, and is removed.", repository, path.name)
    snapshot = cache.find_snapshot()
    try:
        if options.local_files_only:
            raise errors.OfflineModeIsEnabled
        return HubSource(cache, _list_files(cache, options.token, snapshot is None), options.token)
    except errors.RevisionNotFoundError:
        raise CheckpointError(
            f"{repository} has no revision {cache.revision}. Give a branch, a tag or a commit."
        ) from None
    except (errors.HTTPError, OSError, ValueError, KeyError, TypeError) as error:
        # The last three come from a proxy or a login page that answers in the hub's place.
        if snapshot is None:
            raise _refusal(cache, error, offline_remedy) from error
        if not isinstance(error, errors.OfflineModeIsEnabled):
            log.warning("%s: %s. Using the cached copy.", repository, _cause(error))
        if snapshot.name != cache.recorded_commit():
            log.info("%s: taking the cached commit %.7s for main.", repository, snapshot.name)
        return CachedSource(snapshot, repository, _cause(error))


def _list_files(cache: RepositoryCache, token: Token, may_wait: bool) -> Listing:
    """Makes the request of `HfApi.model_info`, which does not wait out a rate limit itself."""
    url = f"{constants.ENDPOINT}/api/models/{cache.repository}"
    if cache.revision != MAIN:
        url += f"/revision/{quote(cache.revision, safe='')}"
    response = utils.http_backoff(
        "GET",
        url,
        params={"blobs": True},
        headers=utils.build_hf_headers(token=token),
        timeout=_LISTING_TIMEOUT,
        retry_on_exceptions=(),
        retry_on_status_codes=(429,) if may_wait else (),
    )
    utils.hf_raise_for_status(response)
    info = huggingface_hub.ModelInfo(**response.json())
    if not (info.sha and info.sha.isalnum() and info.siblings):
        raise ValueError("it lists no files")
    files: dict[str, RemoteFile | None] = {}
    for one in info.siblings:
        sha256 = one.lfs.sha256 if one.lfs else None
        hidden = sha256 is not None and not _SHA256.fullmatch(sha256)
        files[one.rfilename] = None if one.size is None or hidden else RemoteFile(one.size, sha256)
    return Listing(info.sha, files)


@contextmanager
def _as_our_errors(cache: RepositoryCache) -> Iterator[None]:
    try:
        yield
    except (errors.HTTPError, errors.XetDownloadError, OSError, RuntimeError) as caught:
        is_wrapped = isinstance(caught, errors.LocalEntryNotFoundError)
        error = (caught.__cause__ if is_wrapped else None) or caught
        if _status(error) in (401, 403, 404):
            raise _refusal(cache, error) from error
        if isinstance(error, OSError) and error.strerror:
            raise EmuError(
                f"{cache.repository}: cannot write to {cache.root}: {error.strerror}. Set "
                "HF_HOME to another folder."
            ) from error
        raise EmuError(
            f"{cache.repository}: the download broke off: {_cause(error)}. Run the command again. "
            "The files that are complete are kept."
        ) from error


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _cause(error: BaseException) -> str:
    if isinstance(error, errors.OfflineModeIsEnabled):
        setting = "HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else "local_files_only"
        return f"{setting} is set"
    if isinstance(error, errors.LocalTokenNotFoundError):
        return "token=True needs a saved token, which `hf auth login` stores"
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "no such folder, and no such public model on the hub"
    if status := _status(error):
        return f"the hub answers with HTTP status {status}"
    detail = str(error).partition("\n")[0][:120] or type(error).__name__
    return f"the hub cannot be reached ({detail})"


def _refusal(
    cache: RepositoryCache, error: BaseException, offline_remedy: str = ""
) -> CheckpointError:
    name = cache.repository + ("" if cache.revision == MAIN else f" at {cache.revision}")
    if isinstance(error, errors.GatedRepoError):
        page = f"{constants.ENDPOINT}/{cache.repository}"
        remedy = f"Accept its terms at {page}, then run `hf auth login`."
    elif _status(error) in (401, 403, 404):
        remedy = "Check the name, or run `hf auth login` if the model is private."
    else:
        remedy = Message("It is not in the cache. ", offline_remedy)
    return CheckpointError(f"{name}: {_cause(error)}. ", remedy)
