"""A request's pictures: read once, sized, and replaced by their own codes where they carry them."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from PIL.Image import Image, Resampling

from emu_gen.errors import InputError, OptionError
from emu_gen.media import masks
from emu_gen.media.metadata import digest_of, reference_key, stored_codes
from emu_gen.media.pictures import (
    PictureError,
    PictureInput,
    TakesNotes,
    name_of,
    open_picture,
    read_file,
)
from emu_gen.messages import Message, Option
from emu_gen.pipeline.canvas import Canvas
from emu_gen.request import MAX_REFERENCES, Encoded, Reference, Request
from emu_gen.sizes import Grid, check_sides, grid_for_reference
from emu_gen.stream.parser import ImageSegment

log = logging.getLogger("emu_gen")

T = TypeVar("T")


@dataclass(frozen=True)
class Unencoded:
    grid: Grid
    picture: Image

    def digest(self) -> tuple[Grid, tuple[int, int], bytes]:
        return self.grid, self.picture.size, hashlib.sha256(self.picture.tobytes()).digest()


@dataclass(frozen=True)
class Origin:
    """What a result's settings need to know of a reference. Stored codes have only a digest."""

    digest: str | None
    key: bytes | None = field(default=None, repr=False)  # See `reference_key`.


class ReadReference(NamedTuple):
    picture: Image | Encoded  # It may be cached, so the caller must not alter it.
    origin: Origin
    notes: tuple[Message, ...] = ()


class Inputs(NamedTuple):
    references: list[ReadReference]
    canvas: Canvas | None
    notes: list[Message]  # of the references and of the mask


def read_inputs(request: Request, max_pixels: int | None = None) -> Inputs:
    """A reference above `max_pixels` is shrunk, unless the result is to keep its size."""
    keeps_size = request.mask is not None or request.keep_size
    read = [
        read_reference(one, index, None if keeps_size and index == 0 else max_pixels)
        for index, one in enumerate(request.images)
    ]
    notes = [note for one in read for note in one.notes]
    if request.mask_mode and request.mask is None:
        notes.append(Message("There is no mask, so ", Option("mask_mode"), " has no effect."))
    canvas = _canvas(request, read[0].picture, notes.append) if keeps_size else None
    return Inputs(read, canvas, notes)


def read_reference(source: Reference, index: int, max_pixels: int | None = None) -> ReadReference:
    """`index` counts the request's references from 0."""
    if isinstance(source, Encoded):
        return ReadReference(source, Origin(source.digest))
    name = name_of(source, f"image {index + 1}")
    try:
        return _once(source, _read_picture, name, max_pixels)
    except PictureError as error:
        raise PictureError(name, error.fault, index) from error.__cause__


def _read_picture(source: PictureInput, name: str, max_pixels: int | None) -> ReadReference:
    notes: list[Message] = []
    picture = open_picture(source, max_pixels, name=name, note=notes.append)
    key = reference_key(picture)
    return ReadReference(picture, Origin(digest_of(key), key), tuple(notes))


def _canvas(request: Request, first: Image | Encoded, note: TakesNotes) -> Canvas:
    if isinstance(first, Encoded):
        if first.picture is None:
            raise OptionError(
                "keep_size" if request.mask is None else "mask",
                "needs the first reference itself, and only its codes are stored. Give it with ",
                Option("images"),
                ".",
            )
        first = open_picture(first.picture, note=note)
    if request.mask is None:
        return Canvas(first.size)
    # A picture that is its own mask is being extended, or has a hole.
    is_own_mask = request.mask_mode is None and request.mask == request.images[0]
    name = name_of(request.mask, masks.UNNAMED)
    try:
        file = _once(request.mask, read_file) if isinstance(request.mask, Path) else request.mask
    except InputError as error:
        raise OptionError("mask", error.message) from None
    mode = masks.openai_mode(file, name) if is_own_mask else request.mask_mode
    return Canvas(first.size, first, masks.read_mask(file, first, mode, name=name, note=note))


def _once(source: PictureInput, reader: Callable[..., T], *arguments: Any) -> T:
    """Keeps the last few files, because a request is planned before loading and again after it."""
    if isinstance(source, Path):
        with contextlib.suppress(OSError, ValueError):  # `reader` says what is wrong
            status = source.stat()
            # A pipe cannot be read again, so its times are ignored.
            times = (status.st_mtime_ns, status.st_size) if source.is_file() else ()
            read: T = _cached((status.st_dev, status.st_ino, *times), reader, source, *arguments)
            return read
    return reader(source, *arguments)


@functools.lru_cache(MAX_REFERENCES + 1)  # and a mask
def _cached(version: tuple[int, ...], reader: Callable[..., Any], *arguments: Any) -> Any:
    return reader(*arguments)


def usual_grid(picture: Image | Encoded, area: int, stride: int) -> Grid:
    """The grid that a request would give the picture if it named this area."""
    size = picture.grid.pixels(stride) if isinstance(picture, Encoded) else picture.size
    return grid_for_reference(*size, area, stride)


def prepare(
    picture: Image | Encoded,
    area: int,
    stride: int,
    vq: str | None,
    keep_grid: bool,
    note: TakesNotes = log.warning,
) -> ImageSegment | Unencoded:
    """`picture` comes from `open_picture`. `vq` is the network's fingerprint, or None before it is
    loaded, when stored codes are accepted unchecked."""
    if isinstance(picture, Encoded):
        if vq not in (None, picture.vq):
            raise OptionError(
                "images", "the stored references belong to another VQ network. Give them again."
            )
        return ImageSegment(check_sides("area", picture.grid, stride), picture.codes)
    grid = usual_grid(picture, area, stride)
    own = stored_codes(picture, vq, note)
    if own and (keep_grid or own.grid == grid):
        return own
    check_sides("area", grid, stride)
    # Resized now, on the caller's thread, so that a plan that waits holds little memory.
    return Unencoded(grid, picture.resize(grid.pixels(stride), Resampling.BICUBIC))
