"""Checks every example, then encodes the pictures. The processes share both tasks."""

import hashlib
import io
import logging
import socket
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL.Image import Image

from emu_gen.checkpoint.load import load_codec
from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.errors import EmuError, InputError
from emu_gen.io.files import write_whole
from emu_gen.io.progress import ProgressBar
from emu_gen.messages import as_flag
from emu_gen.model.placement import Placement
from emu_gen.pipeline import references
from emu_gen.pipeline.codec import ImageCodec
from emu_gen.pipeline.references import Unencoded
from emu_gen.sizes import Grid
from emu_gen.stream.parser import ImageSegment
from emu_gen.training import digests, sequences
from emu_gen.training.batches import EncodedExample
from emu_gen.training.examples import Example, PictureFile, faults_error
from emu_gen.training.processes import Processes
from vq_decoder.compiling import cache_home

log = logging.getLogger("emu_gen")

CACHE_VERSION = 1

T = TypeVar("T")


class _Checked(NamedTuple):
    digest: str = ""  # of the example's texts and of its pictures' files
    pictures: str = ""  # the digest of those files alone
    length: int = 0
    faults: tuple[str, ...] = ()


class Dataset:
    def __init__(
        self,
        checkpoint: Checkpoint,
        examples: Sequence[Example],
        area: int | None,
        processes: Processes,
    ) -> None:
        self.examples = examples
        self._checkpoint, self._area, self._processes = checkpoint, area, processes
        self.digest, self.longest = "", 0  # these are set by `check`
        self.picture_digests: list[str] = []  # one for each example

    def check(self, path: Path, faults: Sequence[str]) -> None:
        """Decodes every picture. Raises one error for all that is wrong, `faults` included."""
        processes = self._processes
        listing = {one.name: [_size(p) for p in one.pictures] for one in self.examples}
        self._check_same_everywhere(listing, faults)
        checked = processes.share(
            self.examples, lambda own: list(map(self._check_one, self._progress(own, "Checking")))
        )

        def report() -> None:
            if found := [*faults, *(fault for one in checked for fault in one.faults)]:
                raise faults_error(path, found)

        processes.together(report)
        self.digest = hashlib.sha256("".join(one.digest for one in checked).encode()).hexdigest()
        self.picture_digests = [one.pictures for one in checked]
        self.longest = max(one.length for one in checked)

    def _check_same_everywhere(self, listing: dict[str, list], faults: Sequence[str]) -> None:
        """Compares names and sizes alone, so that a file missing on one node shows at once."""
        everyone = self._processes.gather((socket.gethostname(), listing, len(faults)))

        def compare() -> None:
            for rank, (host, other, count) in enumerate(everyone):
                if count < len(faults):
                    raise InputError(faults[-1])
                for name, sizes in other.items():
                    own = listing.get(name)
                    if own is None or (own != sizes and (None in own or None not in sizes)):
                        raise InputError(
                            f"the example {name} is missing, or differs from that on {host} (rank "
                            f"{rank}). Give every node the same data."
                        )

        self._processes.together(compare)

    def area_of(self, task: str) -> int:
        return self._area or int(self._checkpoint.defaults(task)["area"])

    def _prepare(self, picture: Image, area: int, vq: str | None) -> Unencoded | ImageSegment:
        stride = self._checkpoint.vq_config.stride
        return references.prepare(picture, area, stride, vq, keep_grid=False)

    def _check_one(self, example: Example) -> _Checked:
        answer = [None if isinstance(part, PictureFile) else part for part in example.answer]
        texts = example.task, example.prompt, len(example.references), answer, example.is_complete
        digest, grids, faults = hashlib.sha256(ascii(texts + example.alternatives).encode()), [], []
        pictures = hashlib.sha256()
        for picture in example.pictures:
            try:
                digest.update(content := picture.read())
                pictures.update(content)
                grids.append(self._prepare(picture.open(), self.area_of(example.task), None).grid)
            except InputError as error:
                faults.append(error.message.render(as_flag))
        try:
            length = sequences.checked_length(self._checkpoint, example, grids)
        except InputError as error:
            return _Checked(faults=(*faults, f"{example.name}: {error.message.render(as_flag)}"))
        return _Checked(digest.hexdigest(), pictures.hexdigest(), length, tuple(faults))

    def encode(self, placement: Placement) -> list[EncodedExample]:
        def encode_share(own: Sequence[Example]) -> list[EncodedExample]:
            codec, encoded = ImageCodec(load_codec(self._checkpoint, placement), placement), []
            cache = cache_folder() / digests.of_vq(self._checkpoint)[:16]
            for example in self._progress(own, "Encoding"):
                area = self.area_of(example.task)
                images = {one: self._codes(one, area, codec, cache) for one in example.pictures}
                encoded.append(sequences.encode_example(self._checkpoint, example, images))
            return encoded

        return self._processes.share(self.examples, encode_share)

    def _codes(
        self, picture: PictureFile, area: int, codec: ImageCodec, cache: Path
    ) -> ImageSegment:
        """Cached by the file's content, so that another run or a renamed file finds them too."""
        content, vq = picture.read(), codec.network.fingerprint
        path = cache / f"{hashlib.sha256(content).hexdigest()}-{area}.npy"
        try:
            codes = np.load(path)
            return ImageSegment(Grid(*codes.shape), tuple(codes.ravel().tolist()))
        except (OSError, ValueError, EOFError):
            image = codec.encode(self._prepare(picture.open(content), area, vq))
        np.save(stored := io.BytesIO(), np.array(image.codes, dtype=np.int32).reshape(image.grid))
        write_to_cache(path, stored.getvalue())
        return image

    def _progress(self, items: Sequence[T], doing: str) -> Iterable[T]:
        hidden = not self._processes.is_first
        return ProgressBar(items, doing, leave=False, delay=1, unit="example", disable=hidden)


def cache_folder() -> Path:
    return cache_home() / f"codes-v{CACHE_VERSION}"


def write_to_cache(path: Path, content: bytes) -> None:
    try:
        write_whole(path, content)
    except EmuError:
        log.warning("%s cannot be written, so the codes are not cached.", cache_folder())


def _size(picture: PictureFile) -> int | None:
    try:
        return picture.path.stat().st_size
    except (OSError, ValueError):
        return None
