"""A preview of a picture whose codes are not sampled in raster order."""

from collections.abc import Sequence

from PIL import Image

from emu_gen.pipeline.codec import ImageCodec
from emu_gen.sizes import Grid
from emu_gen.stream.parser import ImageSegment

UNDRAWN = (128, 128, 128)


def decode_draft(codec: ImageCodec, grid: Grid, codes: Sequence[int | None]) -> Image.Image | None:
    """The whole picture, grey where `codes` has None. None if all of it would be grey."""
    if codes[0] is None:
        return None
    # The VQ network needs a code in every place, and a neighbour's code distorts the least.
    filled: list[int] = []
    for place, code in enumerate(codes):
        neighbour = place - (grid.columns if place >= grid.columns else 1)
        filled.append(filled[neighbour] if code is None else code)
    picture = codec.decode(ImageSegment(grid, tuple(filled)), preview=True)
    undrawn = bytes(255 * (code is None) for code in codes)
    mask = Image.frombytes("L", (grid.columns, grid.rows), undrawn)
    picture.paste(UNDRAWN, mask=mask.resize(picture.size, Image.Resampling.NEAREST))
    return picture
