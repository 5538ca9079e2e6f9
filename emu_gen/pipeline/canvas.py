"""Edits that keep the first reference's size and, with a mask, its pixels outside the mask."""

from dataclasses import dataclass

from PIL.Image import Image, Resampling

from emu_gen.errors import OptionError
from emu_gen.media import masks
from emu_gen.media.pictures import open_picture
from emu_gen.pipeline import references
from emu_gen.request import Encoded, Request
from emu_gen.sizes import Grid
from emu_gen.stream.parser import ImageSegment


@dataclass(frozen=True)
class Canvas:
    """What the result takes from the first reference. Without a mask, that is only its size."""

    size: tuple[int, int]
    source: Image | None = None
    mask: Image | None = None  # of the same size, and white where the source may change

    def fixed_codes(self, reference: ImageSegment) -> tuple[int | None, ...]:
        """For `Rules`: the first reference's codes, with None for each that is to be sampled."""
        if self.mask is None:
            return ()
        sampled = masks.codes_to_sample(self.mask, reference.grid).flat
        return tuple(
            None if free else code for code, free in zip(reference.codes, sampled, strict=True)
        )

    def finish(self, decoded: Image, grid: Grid) -> Image:
        if self.source is None or self.mask is None:
            return decoded.resize(self.size, Resampling.LANCZOS)
        return masks.blend(decoded, self.source, self.mask, grid)


def canvas_for(request: Request, first: Image | Encoded) -> Canvas | None:
    """`first` is the first reference, as `references.read` gives it."""
    if request.mask is None and not request.keep_size:
        return None
    if isinstance(first, Encoded):
        if first.picture is None:
            raise OptionError(
                "keep_size" if request.mask is None else "mask",
                "needs the first reference itself, and only its codes are stored. "
                "Give it with --image.",
            )
        first = open_picture(first.picture)
    if request.mask is None:
        return Canvas(first.size)
    mask = references.read_once(request.mask, masks.open_mask)
    return Canvas(first.size, first, masks.read_mask(mask, first.size))
