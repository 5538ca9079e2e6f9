"""One way of running a list of layers: its precision, layout, kernels and use of memory."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vq_decoder import fast, strips, winograd
from vq_decoder.blocks import Residual
from vq_decoder.compiling import Compiled

# PyTorch picks other conv kernels up to this many values, and wider indices from 2^31, and either
# would mean another graph. Tensors outside that range run eagerly, and lose little by it.
LARGEST_EAGER = 20_480
_FLAGS_IN_USE = threading.RLock()


@dataclass(frozen=True)
class Route:
    plain: bool = False
    layout: torch.memory_format = torch.channels_last
    dtype: torch.dtype = torch.float32
    fused: bool = False
    winograd: bool = False
    compiled: Compiled | None = None
    strip_values: int | None = None

    def run(self, layers: Sequence[nn.Module], x: Tensor) -> Tensor:
        """x [1, C, H, W] through every layer, giving float32. Leaves x as it is."""
        layout = torch.contiguous_format if self.plain else self.layout
        x = x.to(self.dtype, memory_format=layout, copy=True)
        for layer in layers:
            x = self._step(layer, x)
        return x.float()

    def _step(self, layer: nn.Module, x: Tensor) -> Tensor:
        if self.plain:
            # Channels-last weights would draw the plain path into that layout too.
            weights = {
                name: weight.to(x.device, memory_format=torch.contiguous_format, copy=True)
                for name, weight in layer.named_parameters()
            }
            return torch.func.functional_call(layer, weights, (x,))
        if self.strip_values is not None:
            rows = strips.strip_rows(layer, x.shape[3], self.strip_values)
            if rows is not None and rows < x.shape[2]:
                return strips.run(layer, x, rows)
        if not isinstance(layer, Residual):
            return fast.run(layer, x, self.fused)
        if self.winograd and winograd.is_faster(layer.conv1, *x.shape[2:]):
            return fast.residual(layer, x, self.fused, winograd.conv)
        if self.compiled is not None and _compiles(layer, x):
            # One graph for each pair of widths serves all its blocks, at every height and width.
            torch._dynamo.maybe_mark_dynamic(x, 2)
            torch._dynamo.maybe_mark_dynamic(x, 3)
            return self.compiled(layer, x, self.fused)
        return fast.run(layer, x, self.fused)


def _compiles(block: Residual, x: Tensor) -> bool:
    _, _, height, breadth = x.shape
    sizes = [width * height * breadth for width in block.conv1.weight.shape[:2]]
    # Dynamo treats a side of 1 as a constant.
    return min(height, breadth) > 1 and min(sizes) > LARGEST_EAGER and max(sizes) < 2**31


@contextmanager
def inference(device: torch.device, encode: bool) -> Iterator[None]:
    """Turns off gradients, autocast, TF32 and cuDNN's timing, whatever the caller has set.

    cuDNN rounds float32 convs to TF32 by default, which changes codes. The flags belong to the
    process, so they are put back afterwards.
    """
    backends: Any = torch.backends
    exact = [backends.cudnn.conv, backends.mkldnn.conv]
    if encode:
        exact += [backends.cuda.matmul, backends.mkldnn.matmul]
    with _FLAGS_IN_USE, ExitStack() as stack:

        def set_flag(owner: object, name: str, value: object) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        for owner in exact:
            if owner.fp32_precision not in ("ieee", "none"):
                set_flag(owner, "fp32_precision", "ieee")
        # Timing cuDNN's algorithms would cost seconds at each new size.
        set_flag(backends.cudnn, "benchmark", False)
        # Compiled graphs are specific to these modes, so they must not follow the caller's.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        yield
