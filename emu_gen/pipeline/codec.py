"""The VQ network as the pipeline uses it: Pillow in and out, and off the card when idle."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
from PIL import Image

from emu_gen.media.pictures import to_pixels
from emu_gen.model.placement import Placement
from emu_gen.pipeline.references import Unencoded
from emu_gen.sizes import Grid
from emu_gen.stream.parser import ImageSegment
from vq_decoder.codec import Codec
from vq_decoder.memory import empty_cache, is_out_of_memory
from vq_decoder.model import Part

CACHED_REFERENCES = 64

T = TypeVar("T")


class ImageCodec:
    def __init__(
        self, network: Codec, placement: Placement, make_room: Callable[[], bool] = lambda: False
    ) -> None:
        """`make_room` frees some memory on the device, and returns False if it has none left."""
        self.network, self._placement, self._make_room = network, placement, make_room
        self._encoded: OrderedDict[Hashable, ImageSegment] = OrderedDict()

    def close(self) -> None:
        """Lets go of the weights."""
        del self.network

    def warm_up(self, grid: Grid) -> None:
        self._run("decoder", lambda: self.network.warm_up(*grid))

    def encode(self, reference: ImageSegment | Unencoded) -> ImageSegment:
        if isinstance(reference, ImageSegment):
            return reference
        key = reference.digest()
        if key not in self._encoded:
            pixels = to_pixels(reference.picture, reference.grid, self.network.config.stride)
            codes = self._insist(
                "encoder", lambda: self.network.encode(torch.from_numpy(pixels)[None])
            )
            self._encoded[key] = ImageSegment(reference.grid, tuple(codes.flatten().tolist()))
            if len(self._encoded) > CACHED_REFERENCES:
                self._encoded.popitem(last=False)
        self._encoded.move_to_end(key)
        return self._encoded[key]

    def decode(self, image: ImageSegment, *, preview: bool = False) -> Image.Image:
        """A `preview` is not worth taking memory from the running jobs."""
        codes, run = (
            torch.tensor(image.codes).view(1, *image.grid),
            self._run if preview else self._insist,
        )
        return Image.fromarray(run("decoder", lambda: self.network.decode(codes))[0].numpy())

    def _insist(self, part: Part, work: Callable[[], T]) -> T:
        """Tries again for as long as memory can be freed, since the tokens took far longer."""
        while True:
            try:
                return self._run(part, work)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                failure = error.with_traceback(None)  # which holds the attempt's tensors
            failure.__context__ = None
            if not self._make_room():
                raise failure

    def _run(self, part: Part, work: Callable[[], T]) -> T:
        try:
            with self.network.visiting(self._placement.device, part):
                return work()
        finally:
            # Otherwise tensors that live long would be cut from the freed blocks, and pin them.
            empty_cache(self._placement.device)
