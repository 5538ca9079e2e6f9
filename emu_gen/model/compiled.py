"""The two halves of a layer, compiled once for every layer, row count and cache size."""

import torch
from torch import Tensor

from emu_gen.model.cache import LayerCache
from emu_gen.model.transformer import Layer, LayerFunctions
from vq_decoder.compiling import Compiled


def _any_size(dim: int, *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)


class CompiledLayer:
    """Passes need two rows or more: the compiler would treat one row as a new case."""

    def __init__(self, autotune: bool) -> None:
        # Autotuning picks reductions by timing, so rounding would differ between runs.
        options = {} if autotune else {"deterministic": True}
        # Splitting the search for a row's fp8 scale would cost two more launches a layer.
        options["split_reductions"] = False
        self._before, self._after = (
            Compiled(half, autotune=autotune, options=options, logger="emu_gen")
            for half in LayerFunctions()
        )
        self.functions = LayerFunctions(self._run_before, self._run_after)

    @property
    def failure(self) -> str | None:
        return self._before.failure or self._after.failure

    def _run_before(self, layer: Layer, *arguments: Tensor | LayerCache) -> tuple[Tensor, Tensor]:
        for argument in arguments:
            if isinstance(argument, LayerCache):
                _any_size(1, *argument)
            else:
                _any_size(0, argument)
        return self._before(layer, *arguments)

    def _run_after(self, layer: Layer, *arguments: Tensor) -> tuple[Tensor, Tensor]:
        _any_size(0, *arguments)
        return self._after(layer, *arguments)
