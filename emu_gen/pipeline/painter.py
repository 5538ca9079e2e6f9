"""The VQ network as the pipeline uses it: Pillow in and out, and off the card when idle."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from PIL import Image

from emu_gen.media.pictures import to_pixels
from emu_gen.model.placement import Placement
from emu_gen.pipeline.references import Unencoded
from emu_gen.sizes import Grid
from emu_gen.stream.parser import ImageSegment
from vq_decoder.codec import Codec
from vq_decoder.model import Part

REMEMBERED = 64  # encoded references


class Painter:
    def __init__(self, codec: Codec, placement: Placement) -> None:
        self.codec, self._placement = codec, placement
        self._encoded: OrderedDict[Hashable, ImageSegment] = OrderedDict()

    @contextmanager
    def _on_device(self, part: Part) -> Iterator[None]:
        if not self._placement.offload:
            yield
            return
        try:
            self.codec.to(self._placement.device, part)
            yield
        finally:
            self.codec.to("cpu", part)

    def warm_up(self, grid: Grid) -> None:
        with self._on_device("decoder"):
            self.codec.warm_up(*grid)

    def encode(self, reference: ImageSegment | Unencoded) -> ImageSegment:
        if isinstance(reference, ImageSegment):
            return reference
        key = reference.digest()
        if key not in self._encoded:
            pixels = to_pixels(reference.picture, reference.grid, self.codec.config.stride)
            with self._on_device("encoder"):
                codes = self.codec.encode(torch.from_numpy(pixels)[None])
            self._encoded[key] = ImageSegment(reference.grid, tuple(codes.flatten().tolist()))
            if len(self._encoded) > REMEMBERED:
                self._encoded.popitem(last=False)
        self._encoded.move_to_end(key)
        return self._encoded[key]

    def decode(self, image: ImageSegment) -> Image.Image:
        with self._on_device("decoder"):
            pixels = self.codec.decode(torch.tensor(image.codes).view(1, *image.grid))
        return Image.fromarray(pixels[0].numpy())
