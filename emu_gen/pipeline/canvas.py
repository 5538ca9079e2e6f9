"""Edits that keep the first reference's size and, with a mask, its pixels outside the mask."""

from dataclasses import dataclass

from PIL.Image import Image, Resampling

from emu_gen.media import blending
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
        sampled = blending.codes_to_sample(self.mask, reference.grid).flat
        return tuple(
            None if free else code for code, free in zip(reference.codes, sampled, strict=True)
        )

    def finish(self, decoded: Image, grid: Grid) -> Image:
        if self.source is None or self.mask is None:
            return decoded.resize(self.size, Resampling.LANCZOS)
        return blending.blend(decoded, self.source, self.mask, grid)
