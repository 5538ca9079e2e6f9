"""A checkpoint as transformers' Qwen3, whose layers it has under another model type."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from emu_gen.checkpoint import layout
from emu_gen.checkpoint.merging import merge_hook
from emu_gen.checkpoint.preflight import inspect
from emu_gen.checkpoint.reader import TensorReader
from emu_gen.errors import CheckpointError, InputError, OptionError
from emu_gen.io.progress import ProgressBar
from emu_gen.model.config import ModelConfig
from emu_gen.model.placement import place
from emu_gen.options import ModelOptions

if TYPE_CHECKING:
    from transformers import Qwen3ForCausalLM


def load_qwen3(options: ModelOptions | str) -> "Qwen3ForCausalLM":
    """The network that `Pipeline.load(options)` runs, with `options.lora` merged in.

    It has a copy of the weights of its own. `config.first_code` is the id of code 0, and the ids
    from there on are the codebook. Options that only tune the engine have no effect on it.
    """
    if not isinstance(options, ModelOptions):
        options = ModelOptions(model=options)
    for name in ("quantize", "tensor_parallel"):
        if getattr(options, name) not in (None, 1):
            raise OptionError(name, "Qwen3 gets the whole, unquantised weights. Leave it out.")
    placement, checkpoint = place(options), inspect(options)
    if checkpoint.family.diagonal:
        raise CheckpointError(
            f"{checkpoint.name} decodes along diagonals, with layers and heads that Qwen3 lacks. "
            "Give a raster model, such as u0-4b."
        )
    if checkpoint.scheme is not None:
        raise CheckpointError(
            f"{checkpoint.source.where()} is stored as {checkpoint.scheme}, which Qwen3 cannot "
            "run. Give the released weights."
        )
    model = empty_qwen3(checkpoint.config)
    model.config.first_code, model.config.dtype = checkpoint.config.first_code, placement.dtype
    reader = TensorReader(checkpoint, hook=merge_hook(checkpoint.adapters), dtype=placement.dtype)
    with ProgressBar(reader, "Loading", len(reader.recipes), leave=False, delay=1) as read:
        ours = ((name, parts.pop("weight").to(placement.device)) for name, parts in read)
        model.load_state_dict(as_released(checkpoint.config, ours), assign=True)
    return model.to(placement.device)


def empty_qwen3(ours: ModelConfig) -> "Qwen3ForCausalLM":
    """With no weights yet. A diagonal model's vertical layers follow the others."""
    try:
        from transformers import Qwen3Config, Qwen3ForCausalLM
    except ImportError:
        raise InputError("this needs transformers: pip install 'emu-gen[bench]'") from None
    config = Qwen3Config(**ours.as_qwen3())
    with torch.device("meta"):
        model = Qwen3ForCausalLM(config).eval()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)  # not on meta
    return model


def as_released(config: ModelConfig, ours: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Our tensors under the released names. All but the heads are views, and take no memory."""
    recipes, released = layout.recipes(config), dict[str, Tensor]()
    for name, tensor in ours:
        recipe, row = recipes[name], 0
        if recipe.side_by_side:  # we hold no text rows of these heads, so zeros stand for them
            halves = tensor[: config.codebook_size].chunk(2, dim=1)
            for piece, half in zip(recipe.pieces, halves, strict=True):
                released[piece.source] = pad(half, (0, 0, piece.rows.start, 0))
            continue
        for source, rows in recipe.pieces:
            part = tensor[row : row + len(rows)]
            released[source] = torch.cat([released[source], part]) if rows.start else part
            row += len(rows)
    return released
