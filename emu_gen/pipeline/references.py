"""Reference pictures: read once, sized, and replaced by their own codes where they carry them."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from PIL.Image import Image, Resampling

from emu_gen.errors import InputError, OptionError
from emu_gen.media.metadata import read_settings, stored_codes
from emu_gen.media.pictures import Source, open_picture
from emu_gen.request import MAX_REFERENCES, Encoded, Reference
from emu_gen.sizes import Grid, check_sides, grid_for_reference
from emu_gen.stream.parser import ImageSegment


@dataclass(frozen=True)
class Unencoded:
    grid: Grid
    picture: Image

    def digest(self) -> tuple[Grid, tuple[int, int], bytes]:
        return self.grid, self.picture.size, hashlib.sha256(self.picture.tobytes()).digest()


def read(reference: Reference) -> Image | Encoded:
    return reference if isinstance(reference, Encoded) else read_once(reference, open_picture)


def read_once(source: Source, reader: Callable[[Source], Image]) -> Image:
    """Keeps the last few files, because a request is planned before loading and again after it.

    The caller must not alter the image.
    """
    if isinstance(source, Path):
        with contextlib.suppress(OSError, ValueError):  # `reader` says what is wrong
            status = source.stat()
            # A pipe cannot be read again, so its times are ignored.
            version = (status.st_mtime_ns, status.st_size) if source.is_file() else ()
            return _read_file(source, reader, (status.st_dev, status.st_ino, *version))
    return reader(source)


@functools.lru_cache(MAX_REFERENCES + 1)  # and a mask
def _read_file(path: Path, reader: Callable[[Source], Image], version: tuple[int, ...]) -> Image:
    return reader(path)


def prepare(
    picture: Image | Encoded, area: int, stride: int, vq: str | None, keep_grid: bool
) -> ImageSegment | Unencoded:
    """`picture` comes from `read`. `vq` is the network's fingerprint, or None before it is loaded,
    when stored codes are accepted unchecked."""
    if isinstance(picture, Encoded):
        if vq not in (None, picture.vq):
            raise OptionError(
                "image", "the stored references belong to another VQ network. Give them again."
            )
        return ImageSegment(check_sides("area", picture.grid, stride), picture.codes)
    grid = grid_for_reference(picture.width, picture.height, area, stride)
    own = stored_codes(picture, vq or _claimed_vq(picture))
    if own and (keep_grid or own.grid == grid):
        return own
    check_sides("area", grid, stride)
    # Resized now, on the caller's thread, so that a plan that waits holds little memory.
    return Unencoded(grid, picture.resize(grid.pixels(stride), Resampling.BICUBIC))


def _claimed_vq(picture: Image) -> str:
    with contextlib.suppress(InputError):
        if settings := read_settings(picture):
            return str(settings.model.get("vq"))
    return ""
