"""A request's pictures: read once, sized, and replaced by their own codes where they carry them."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from PIL import ImageOps
from PIL.Image import Image, Resampling

from emu_gen.errors import InputError, OptionError
from emu_gen.media import masks
from emu_gen.media.metadata import digest_of, reference_key, stored_codes
from emu_gen.media.originals import open_original
from emu_gen.media.pictures import (
    PictureError,
    PictureInput,
    TakesNotes,
    name_of,
    open_picture,
    read_file,
)
from emu_gen.messages import Message, Option
from emu_gen.pipeline.canvas import Canvas, border_for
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
    original: Image | None = None  # See `open_original`. It is there if the result keeps its size.
    losses: tuple[Message, ...] = ()  # of the original


class Inputs(NamedTuple):
    references: list[ReadReference]
    canvas: Canvas | None
    notes: list[Message]  # of the references and of the mask


def read_inputs(request: Request, max_pixels: int | None = None) -> Inputs:
    """A reference above `max_pixels` is shrunk, unless the result is to keep its size."""
    read = [
        read_reference(one, index, max_pixels, is_kept=request.keeps_size and index == 0)
        for index, one in enumerate(request.images)
    ]
    notes = [note for one in read for note in one.notes]
    if request.mask_mode and request.mask is None:
        notes.append(Message("There is no mask, so ", Option("mask_mode"), " has no effect."))
    canvas = _canvas(request, read[0], notes) if request.keeps_size else None
    return Inputs(read, canvas, notes)


def read_reference(
    source: Reference, index: int, max_pixels: int | None = None, is_kept: bool = False
) -> ReadReference:
    """`index` counts the request's references from 0. One that `is_kept` is read whole."""
    if isinstance(source, Encoded):
        return ReadReference(source, Origin(source.digest))
    name = name_of(source, f"image {index + 1}")
    try:
        return _once(source, _read_picture, name, None if is_kept else max_pixels, is_kept)
    except PictureError as error:
        raise PictureError(name, error.fault, index) from error.__cause__


def _read_picture(
    source: PictureInput, name: str, max_pixels: int | None, is_kept: bool
) -> ReadReference:
    notes: list[Message] = []
    if is_kept:
        picture, original, losses = open_original(source, name, notes.append)
    else:
        picture = open_picture(source, max_pixels, name=name, note=notes.append)
        original, losses = None, []
    key = reference_key(picture)
    origin = Origin(digest_of(key), key)
    return ReadReference(picture, origin, tuple(notes), original, tuple(losses))


def _canvas(request: Request, first: ReadReference, notes: list[Message]) -> Canvas:
    picture, original, losses = first.picture, first.original, first.losses
    if isinstance(picture, Encoded):
        picture, original = _stand_in(request, picture, notes.append)
    assert original is not None
    notes += losses if request.is_blended else ()
    mask = None if request.mask is None else _mask(request, request.mask, picture, notes.append)
    return Canvas(original, mask, border_for(request.extend, picture.size))


def _stand_in(request: Request, first: Encoded, note: TakesNotes) -> tuple[Image, Image]:
    """For a reference in codes: an earlier result, as `open_original` gives it, less its border."""
    if first.picture is None or isinstance(request.extend, str):
        raise OptionError(
            "extend" if request.extend else "keep_size" if request.mask is None else "mask",
            "needs the first reference itself, and only its codes are stored. Give it with ",
            Option("images"),
            ".",
        )
    picture, original, _ = open_original(first.picture, name_of(first.picture), note)
    if request.extend is None:
        return picture, original
    left, top, right, bottom = request.extend
    if left + right >= picture.width or top + bottom >= picture.height:
        raise OptionError("extend", "is larger than the picture that comes with the codes")
    return ImageOps.crop(picture, request.extend), ImageOps.crop(original, request.extend)


def _mask(request: Request, given: PictureInput, source: Image, note: TakesNotes) -> Image:
    # A picture that is its own mask has a hole, or a transparent border.
    is_own_mask = request.mask_mode is None and given == request.images[0]
    name = name_of(given, masks.UNNAMED)
    try:
        file = _once(given, read_file) if isinstance(given, Path) else given
    except InputError as error:
        raise OptionError("mask", error.message) from None
    mode = masks.openai_mode(file, name) if is_own_mask else request.mask_mode
    return masks.read_mask(file, source, mode, name=name, note=note)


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
