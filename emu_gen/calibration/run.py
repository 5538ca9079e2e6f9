"""A whole calibration: check that it fits, sample the pictures, and go through the layers."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from emu_gen.calibration import pictures
from emu_gen.calibration.layers import Divergences, LayerByLayer, host_bytes
from emu_gen.checkpoint.memory import available
from emu_gen.checkpoint.source import size_text
from emu_gen.errors import DoesNotFitError, OptionError
from emu_gen.model.lowbit.formats import Parts
from emu_gen.options import ModelOptions
from emu_gen.pipeline.plan import make_plan
from emu_gen.pipeline.sizing import find_model, size_for
from emu_gen.request import Request

log = logging.getLogger("emu_gen")


class Calibration:
    def __init__(
        self, options: ModelOptions, prompts: Sequence[Request], count: int | None = None
    ) -> None:
        """Raises for all that shows without the weights. `count` is the number of pictures."""
        # Beside int4, the int8 cache costs no quality to speak of, and twice the pictures fit.
        model = find_model(replace(options, quantize="int4", kv_cache="int8"), refuse=False)
        checkpoint = model.checkpoint
        if checkpoint.scheme is not None:
            raise OptionError(
                "calibrate",
                f"{checkpoint.source.where()} is already quantised. Give the released weights.",
            )
        self.requests, self.held_out = pictures.choose_requests(prompts, checkpoint, count)
        plans = [make_plan(request, checkpoint) for request in self.requests + self.held_out]
        self._sizing, count = size_for(model, [plan.outline for plan in plans]), len(self.requests)
        if not (verdict := self._sizing.judge()).fits:
            other = " or --device cpu" if model.placement.kind.own_memory else ""
            raise DoesNotFitError(
                f"sampling the pictures in int4 needs {size_text(verdict.need.total)}, and "
                f"{size_text(verdict.available)} is free. Use a smaller --size{other}."
            )
        rows = map(pictures.count_rows, (plans[:count], plans[count:]))
        need = host_bytes(checkpoint.config, model.placement, *rows)
        if need > (free := available(torch.device("cpu"))):
            raise DoesNotFitError(
                f"calibrating on {count:,} pictures needs {size_text(need)} of host "
                f"memory, and {size_text(free)} is free. Use fewer --pictures."
            )
        self._prompts = len(prompts)

    def start(self) -> Iterator[Parts]:
        """Samples the pictures. Returns `LayerByLayer.matrices`."""
        count, both, model = len(self.requests), self.requests + self.held_out, self._sizing.model
        log.info(
            "Sampling %d pictures from %d of %d prompts: %d to calibrate on and %d to measure on.",
            *(len(both), min(len(both), self._prompts), self._prompts, count, len(self.held_out)),
        )
        sampled = pictures.sample(self._sizing, both)
        self._layers = LayerByLayer(
            model.checkpoint, model.placement, sampled[:count], sampled[count:]
        )
        return self._layers.matrices()

    def divergences(self) -> Divergences:
        return self._layers.divergences()
