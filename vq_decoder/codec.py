"""Pixels to codes and back, by the fastest route that passes its check."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from vq_decoder import checkpoint, memory, strips
from vq_decoder.config import VQConfig, VQError
from vq_decoder.model import Part, VQModel, from_pixels, random_model, to_pixels
from vq_decoder.route import Route, inference
from vq_decoder.selection import DecoderOptions, Selection
from vq_decoder.trial import Verdict

log = logging.getLogger("vq_decoder")

Half = bool | Literal["bfloat16"] | None

# Float16 is the more exact, and bfloat16 is the one that cannot overflow.
_HALF_DTYPES = {True: ("float16", "bfloat16"), "bfloat16": ("bfloat16",), False: ()}
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Codec:
    """A VQ network for inference. It takes over `model`, whose weights it rearranges in place.

    An option left as None suits the device that the weights are on when they are used: `compile`
    and `half` are on for CUDA, and `low_memory` is chosen for each picture. The first two apply to
    decoding alone, since rounding in the encoder changes codes. `half="bfloat16"` skips float16,
    which is slow on most CPUs.
    """

    def __init__(
        self,
        model: VQModel,
        compile: bool | None = None,
        autotune: bool = False,
        half: Half = None,
        low_memory: bool | None = None,
    ) -> None:
        if autotune and compile is False:
            raise VQError("autotune is a way of compiling, and compile is off; drop one of them")
        if half is not None and half not in _HALF_DTYPES:
            raise VQError(f"half must be True, False or 'bfloat16', not {half!r}")
        self.config = model.config
        self._model = model.eval().requires_grad_(False).float()
        self._model.decoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._compile, self._autotune = autotune or compile, autotune
        self._half, self._low_memory = half, low_memory
        self._selections: dict[tuple[bool, str], Selection] = {}
        self._said: set[str] = set()

    @classmethod
    @torch.inference_mode(False)
    def load(
        cls,
        folder: str | Path,
        device: str | torch.device = "cpu",
        compile: bool | None = None,
        autotune: bool = False,
        half: Half = None,
        low_memory: bool | None = None,
    ) -> "Codec":
        """Read a folder in either released layout."""
        codec = cls(checkpoint.load(folder, device), compile, autotune, half, low_memory)
        if codec.device.type == "mps":  # It is refused now if it differs from the CPU.
            codec.self_check()
        return codec

    @classmethod
    @torch.inference_mode(False)
    def random(
        cls,
        config: VQConfig,
        device: str | torch.device = "cpu",
        compile: bool | None = None,
        autotune: bool = False,
        half: Half = None,
        low_memory: bool | None = None,
    ) -> "Codec":
        """Seeded noise weights, made on the device, for benchmarks."""
        return cls(random_model(config, device), compile, autotune, half, low_memory)

    @property
    def device(self) -> torch.device:
        """Where decoding runs."""
        return self._device(encode=False)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the codebook, rounded to float16 so that a copy stored that way matches."""
        table = self._model.quantize.embedding.weight.cpu().half().numpy()
        digest = hashlib.sha256(str(table.shape).encode())
        digest.update(table.data)
        return digest.hexdigest()[:16]

    @torch.inference_mode(False)
    def to(self, device: str | torch.device, only: Part | None = None) -> "Codec":
        """Move the weights, or `only` those of one direction. Checks and graphs stay valid."""
        self._model.part(only).to(device)
        return self

    @contextmanager
    def visiting(self, device: str | torch.device, only: Part | None = None) -> Iterator[None]:
        """As `to`, for one block. The weights stay where they were too, so none is copied back."""
        homes = [(weight, weight.data) for weight in self._model.part(only).parameters()]
        try:
            self.to(device, only)
            yield
        finally:
            for weight, home in homes:
                weight.data = home

    def encode(self, pixels: Tensor) -> Tensor:
        """uint8 [B, H, W, 3] on any device -> int64 [B, rows, columns] on the CPU"""
        stride = self.config.stride
        if not _is_tensor(pixels, 4, (torch.uint8,)) or pixels.shape[3] != 3:
            raise VQError(f"pixels must be a uint8 tensor [B, H, W, 3], not {_describe(pixels)}")
        _, height, breadth, _ = pixels.shape
        if height % stride or breadth % stride:
            raise VQError(
                f"a picture's sides must be multiples of {stride}, not {breadth}×{height}"
            )
        device, table = self._device(encode=True), self._model.quantize
        codes = []
        with inference(device, encode=True):
            for picture in pixels.split(1):
                # Scaled on the CPU, whose division CUDA's does not match to the last bit.
                x = from_pixels(picture.cpu()).to(device)
                latents = self._run(x, height // stride, breadth // stride, encode=True)
                codes.append(table.search(latents.to(table.embedding.weight.device)).cpu())
        return torch.cat(codes)

    def decode(self, codes: Tensor) -> Tensor:
        """Integers [B, rows, columns] on any device -> uint8 [B, H, W, 3] on the CPU"""
        if not _is_tensor(codes, 3, _INTEGERS):
            raise VQError(
                f"codes must be an integer tensor [B, rows, columns], not {_describe(codes)}"
            )
        codes, size = codes.cpu().long(), self.config.codebook_size
        if len(outside := codes[(codes < 0) | (codes >= size)]):
            raise VQError(f"code {int(outside[0])} is outside the codebook, 0 to {size - 1}")
        table = self._model.quantize
        pictures = []
        with inference(self.device, encode=False):
            for grid in codes.split(1):
                x = table(grid.to(table.embedding.weight.device)).to(self.device)
                pictures.append(to_pixels(self._run(x, *grid.shape[1:], encode=False)).cpu())
        return torch.cat(pictures)

    def warm_up(self, rows: int, columns: int) -> None:
        """Checks and compiles now, so that the first picture need not wait for it."""
        if rows < 1 or columns < 1:
            raise VQError(f"a grid needs a row and a column, not {rows}*{columns}")
        with inference(self.device, encode=False):
            self._selection(encode=False)
        if self.device.type != "cpu":  # cuDNN loads and chooses its kernels at each size.
            self.decode(torch.zeros(1, rows, columns, dtype=torch.int64))

    def self_check(self) -> list[Verdict]:
        """(name, passed, detail) for each fast path, against the plain one.

        A path that failed is listed, and is not in use. One that this machine lacks is left out.
        """
        results = []
        for encode in (True, False):
            with inference(self._device(encode), encode):
                selection = self._selection(encode, verify=True)
                if self._low_memory is not False:
                    _ = selection.strips_work
            results += selection.checks
        return results

    def _device(self, encode: bool) -> torch.device:
        return (self._model.quant_conv if encode else self._model.post_quant_conv).weight.device

    def _selection(self, encode: bool, verify: bool = False) -> Selection:
        kind = self._device(encode).type
        cuda, options = kind == "cuda", DecoderOptions()
        if not encode:
            half = _HALF_DTYPES[cuda if self._half is None else self._half]
            compile = cuda if self._compile is None else self._compile
            options = DecoderOptions(half, cuda, compile, self._autotune)
        verify = verify or kind != "cpu" or options != DecoderOptions()
        known = self._selections.get((encode, kind))
        if known is None or (verify and not known.verify):
            known = self._selections[encode, kind] = Selection(self._model, encode, options, verify)
        return known

    def _run(self, x: Tensor, rows: int, columns: int, *, encode: bool) -> Tensor:
        """x [1, C, H, W] through the encoder or the decoder, for a grid of that many codes."""
        selection = self._selection(encode)
        for route in (selection.fastest, selection.float32):
            short = self._memory_is_short(route, rows, columns, encode)
            result = self._run_within_memory(selection, route, x, short)
            if result.isfinite().all():
                return result
            if route.dtype == torch.float32:
                break
            self._note("A picture overflowed half precision; such pictures are decoded in float32.")
        raise VQError("the VQ network gives values that are not numbers; download it again")

    def _memory_is_short(self, route: Route, rows: int, columns: int, encode: bool) -> bool:
        if self._low_memory is not None:
            return self._low_memory
        # Past 32-bit indices, PyTorch may leave cuDNN for a conv that needs 9 times the memory.
        if rows * columns * self.config.stride**2 * self.config.widths[0] >= 2**31:
            return True
        device = self._device(encode)
        mode = {"encode": encode, "half": route.dtype != torch.float32, "low_memory": False}
        needed = memory.working_bytes(self.config, rows, columns, **mode, device_type=device.type)
        return memory.HEADROOM * needed > memory.free_bytes(device)

    def _run_within_memory(
        self, selection: Selection, route: Route, x: Tensor, short: bool
    ) -> Tensor:
        if not short:
            try:
                return route.run(selection.layers, x)
            except (RuntimeError, MemoryError) as error:
                if self._low_memory is False or not memory.is_out_of_memory(error):
                    raise
            # Outside the handler, the traceback no longer holds the failed attempt's tensors.
            memory.empty_cache(x.device)
        if selection.strips_work:
            route = replace(route, strip_values=strips.STRIP_VALUES)
            if self._low_memory is None:
                self._note("To save memory the VQ network works in strips, which is slower.")
        return route.run(selection.layers, x)

    def _note(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message)


def _is_tensor(value: object, dimensions: int, dtypes: tuple[torch.dtype, ...]) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.dim() == dimensions and value.dtype in dtypes and value.numel() > 0


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
