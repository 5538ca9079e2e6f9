"""Reference pictures: read once, sized, and replaced by their own codes where they carry them."""

import contextlib
import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

from PIL.Image import Image, Resampling

from emu_gen.errors import InputError, OptionError
from emu_gen.media.metadata import read_settings, stored_codes
from emu_gen.media.pictures import open_picture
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
    if isinstance(reference, Encoded):
        return reference
    if isinstance(reference, Path):
        with contextlib.suppress(OSError, ValueError):  # `open_picture` says what is wrong
            status = reference.stat()
            # A pipe is read once and kept, whatever its times say.
            version = (status.st_mtime_ns, status.st_size) if reference.is_file() else ()
            return _read_file(reference, (status.st_dev, status.st_ino, *version))
    return open_picture(reference)


@functools.lru_cache(MAX_REFERENCES)
def _read_file(path: Path, version: tuple[int, ...]) -> Image:
    """A request is planned before loading and again after it, and `-n` repeats it."""
    return open_picture(path)


def prepare(
    reference: Reference, area: int, stride: int, vq: str | None, keep_grid: bool
) -> ImageSegment | Unencoded:
    """`vq` is the network's fingerprint, or None before it is loaded, when any is believed."""
    picture = read(reference)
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
