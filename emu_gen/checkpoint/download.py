"""Large files, fetched so that a broken download goes on from its last byte.

huggingface_hub retries within a run, but throws a partial file away when the run ends. With
shards of 5 GB, a slow line might never finish one.
"""

import hashlib
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status
from tqdm import tqdm

from emu_gen.checkpoint.source import size_text
from emu_gen.errors import EmuError

log = logging.getLogger("emu_gen")

STREAMS = 8
PAUSES = (0.0, 1.0, 3.0, 10.0)  # seconds before each new try, counted from the last progress


class Job(NamedTuple):
    url: str
    target: Path
    size: int
    sha256: str

    @property
    def partial(self) -> Path:
        return self.target.with_name(f"{self.target.name}.resumable.incomplete")

    def done(self) -> int:
        """The bytes that an earlier run left."""
        size = self.partial.stat().st_size if self.partial.is_file() else 0
        return size if size <= self.size else 0


def status_of(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _get(url: str, first: int, last: int) -> Any:
    headers = build_hf_headers() | {"Range": f"bytes={first}-{last}", "Accept-Encoding": "identity"}
    # The client drops the token on a redirect to another host, such as the hub's file store.
    return get_session().stream(
        "GET",
        url,
        headers=headers,
        follow_redirects=True,
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
    )


def read_start(url: str, count: int) -> bytes:
    """Hangs up after `count` bytes, so that a server that ignores ranges costs no more."""
    start = bytearray()
    if count:
        with _get(url, 0, count - 1) as response:
            hf_raise_for_status(response)
            for chunk in response.iter_bytes():
                start += chunk
                if len(start) >= count:
                    break
    return bytes(start[:count])


def fetch(name: str, jobs: Sequence[Job]) -> None:
    if not jobs:
        return
    total, done = sum(job.size for job in jobs), sum(job.done() for job in jobs)
    log.info("Downloading %s of %s to %s", size_text(total - done), name, constants.HF_HUB_CACHE)
    stop, counting = threading.Event(), threading.Lock()
    bar = tqdm(
        desc=name, total=total, initial=done, unit="B", unit_scale=True, leave=False, disable=None
    )

    def advance(count: int) -> None:
        with counting:
            bar.update(count)

    pool = ThreadPoolExecutor(STREAMS, "emu-gen-download")
    try:
        for future in as_completed([pool.submit(_fetch_one, job, advance, stop) for job in jobs]):
            future.result()
    finally:  # on Ctrl-C or a failure, the other streams stop at their next chunk
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)
        bar.close()


def _fetch_one(job: Job, advance: Callable[[int], None], stop: threading.Event) -> None:
    # The lock that huggingface_hub takes for this file, so that other programs wait too.
    repository = job.target.parents[1]
    lock = FileLock(repository.parent / ".locks" / repository.name / f"{job.sha256}.lock")
    for folder in (job.target.parent, Path(lock.lock_file).parent):
        folder.mkdir(parents=True, exist_ok=True)
    while not stop.is_set():
        try:
            with lock.acquire(timeout=1):
                if not job.target.is_file() or job.target.stat().st_size != job.size:
                    _complete(job, advance, stop)
                return
        except Timeout:
            continue


def _complete(job: Job, advance: Callable[[int], None], stop: threading.Event) -> None:
    furthest, failures = job.done(), 0
    while job.done() < job.size:
        try:
            _append(job, advance, stop)
        except errors.HTTPError as error:
            status = status_of(error) or 500  # with no answer at all, another try may help too
            if (status < 500 and status != 429) or failures == len(PAUSES):
                raise
        if job.done() > furthest:
            furthest, failures = job.done(), 0
        elif failures == len(PAUSES) and not stop.is_set():
            raise ConnectionError("the server sends less than the whole file")
        if job.done() < job.size and stop.wait(PAUSES[min(failures, len(PAUSES) - 1)]):
            return
        failures += 1
    with job.partial.open("rb") as file:
        is_sound = hashlib.file_digest(file, "sha256").hexdigest() == job.sha256
    if not is_sound:
        job.partial.unlink()
        raise EmuError(f"{job.url} arrived with the wrong checksum. Run the command again.")
    job.partial.replace(job.target)


def _append(job: Job, advance: Callable[[int], None], stop: threading.Event) -> None:
    done = job.done()
    with _get(job.url, done, job.size - 1) as response:
        hf_raise_for_status(response)
        if response.status_code != 206:  # the server ignores ranges, and sends it all
            advance(-done)
            done = 0
        with job.partial.open("ab" if done else "wb") as file:
            for chunk in response.iter_bytes():
                file.write(chunk)
                advance(len(chunk))
                if stop.is_set():
                    return
