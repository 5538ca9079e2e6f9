"""Loading one rank's share of a checkpoint."""

from collections.abc import Callable

import torch
from torch import Tensor

from emu_gen.checkpoint.load import load_model
from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.checkpoint.reader import is_split_by_inputs
from emu_gen.model.lowbit.formats import INPUT_MULTIPLE, Parts, quantize
from emu_gen.model.placement import Placement
from emu_gen.model.transformer import Transformer
from emu_gen.parallel.collectives import largest_over_ranks


def load_slices(
    checkpoint: Checkpoint, placement: Placement, check: Callable[[], None]
) -> Transformer:
    """All ranks call it together. `check` raises if there is no point in going on.

    A quantised share has the very numbers of the whole matrix's quantisation. The exception is
    int4 made while loading, whose column scales are fitted to the share.
    """

    def prepare(name: str, parts: Parts) -> tuple[Parts, str | None]:
        check()
        stored, wanted = checkpoint.scheme, placement.quantize
        needs_other_ranks = is_split_by_inputs(name) and name != "embedding"
        if stored is None and wanted in ("int8", "fp8") and needs_other_ranks:
            return _quantize_with_whole_rows(parts["weight"].to(placement.device), wanted), wanted
        return parts, stored

    return load_model(checkpoint, placement, prepare)


def _quantize_with_whole_rows(columns: Tensor, scheme: str) -> Parts:
    """Appends the whole row's largest weight, so that every rank computes the same scale."""
    largest = columns.abs().amax(1, keepdim=True).float()
    largest_over_ranks(largest)
    spare = largest.to(columns.dtype).expand(-1, INPUT_MULTIPLE)
    parts = quantize(torch.cat([columns, spare], dim=1), scheme)
    return parts | {"weight": parts["weight"][:, :-INPUT_MULTIPLE]}
