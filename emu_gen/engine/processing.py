"""Calls a request's `logits_processor`, so that a fault in it ends that request alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from emu_gen.engine.packing import integers, upload
from emu_gen.errors import OptionError
from emu_gen.request import LogitsProcessor
from vq_decoder.memory import is_out_of_memory


@dataclass(eq=False)
class Processing:
    """One call, for the codes that one job samples in one pass."""

    processor: LogitsProcessor
    places: list[tuple[int, int]]  # each code's row and column
    _failure: Exception | None = None

    def scores(self, conditional: Tensor, unconditional: Tensor) -> Tensor:
        """Two of [codes, codebook] -> [codes, codebook]. They are all NaN if the call fails."""
        places = upload(integers(self.places), conditional.device)
        try:
            scores = self.processor(conditional, unconditional, places)
            if (found := getattr(scores, "shape", type(scores).__name__)) != conditional.shape:
                raise ValueError(f"it must return {conditional.shape}, and returned {found}")
            return scores.to(conditional).contiguous()
        except Exception as error:
            if is_out_of_memory(error):  # The engine makes room, and repeats the pass.
                raise
            self._failure = error
            return torch.full_like(conditional, torch.nan)

    def error(self) -> OptionError:
        """Why no code could be sampled from the scores."""
        cause = "its scores for a code hold NaN or infinity, or are all minus infinity"
        if self._failure is not None:
            cause = f"{type(self._failure).__name__}: {self._failure}"
        error = OptionError("logits_processor", cause)
        error.__cause__ = self._failure  # so that a traceback shows the line in the processor
        return error
