"""Which stored tensors make each of the transformer's."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from emu_gen.checkpoint.headers import StoredTensor
from emu_gen.checkpoint.source import some
from emu_gen.model.config import ModelConfig
from emu_gen.model.linear import stored_shapes

FLOATS = (torch.bfloat16, torch.float16, torch.float32)

Shape = tuple[int, ...]
# A stored tensor's shape and dtype. None stands for any of FLOATS.
Wanted = dict[str, tuple[Shape, torch.dtype | None]]


class Piece(NamedTuple):
    source: str  # a tensor of the released layout
    rows: range


class Recipe(NamedTuple):
    """One of our tensors: its pieces one below the other, then zeros up to `shape`."""

    shape: Shape
    pieces: tuple[Piece, ...]


def recipes(config: ModelConfig) -> dict[str, Recipe]:
    """By our names, the largest first: their passing copies come while memory is still empty."""

    def stack(shape: Shape, sources: dict[str, int]) -> Recipe:
        return Recipe(shape, tuple(Piece(f"{s}.weight", range(n)) for s, n in sources.items()))

    def whole(source: str, *shape: int) -> Recipe:
        return stack(shape, {source: shape[0]})

    c, heads, shapes = config, config.head_shapes(), config.layer_shapes()
    head_rows = {"text_head": range(c.first_code), "code_head": range(c.first_code, c.vocab_size)}
    found = {"embedding": whole("model.embed_tokens", c.vocab_size, c.width)}
    for name, rows in head_rows.items():
        found[f"{name}.weight"] = Recipe(heads[name], (Piece("lm_head.weight", rows),))
    for index in range(c.layers):
        layer = f"model.layers.{index}"
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        counts = {"q": c.heads, "k": c.kv_heads, "v": c.kv_heads}
        qkv = {f"{attention}.{part}_proj": n * c.head_size for part, n in counts.items()}
        gate_up = {f"{mlp}.{part}_proj": c.feed_forward for part in ("gate", "up")}
        ours = {
            "attention_norm": whole(f"{layer}.input_layernorm", c.width),
            "qkv": stack(shapes["qkv"], qkv),
            "q_norm": whole(f"{attention}.q_norm", c.head_size),
            "k_norm": whole(f"{attention}.k_norm", c.head_size),
            "out": whole(f"{attention}.o_proj", *shapes["out"]),
            "feed_forward_norm": whole(f"{layer}.post_attention_layernorm", c.width),
            "gate_up": stack(shapes["gate_up"], gate_up),
            "down": whole(f"{mlp}.down_proj", *shapes["down"]),
        }
        found |= {f"layers.{index}.{name}.weight": recipe for name, recipe in ours.items()}
    return found | {"norm.weight": whole("model.norm", c.width)}


def linear_name(name: str, shape: Shape) -> str | None:
    """The `Linear` that our tensor `name` is the weight of, if any."""
    return name.removesuffix(".weight") if len(shape) == 2 and name != "embedding" else None


def is_head(linear: str) -> bool:
    return linear.endswith("_head")


def released_tensors(config: ModelConfig) -> Wanted:
    # The pieces of the head come in order, so the last one gives its length.
    return {
        piece.source: ((piece.rows.stop, *recipe.shape[1:]), None)
        for recipe in recipes(config).values()
        for piece in recipe.pieces
    }


def converted_tensors(config: ModelConfig, scheme: str | None) -> Wanted:
    """A folder from `convert` has our names, and each matrix in the parts of its scheme."""
    wanted: Wanted = {}
    for name, (shape, _) in recipes(config).items():
        if scheme and (linear := linear_name(name, shape)):
            parts = stored_shapes((shape[0], shape[1]), scheme, is_head(linear))
            wanted |= {f"{linear}.{p}": (tuple(s), dtype) for p, (s, dtype) in parts.items()}
        else:
            wanted[name] = (shape, None)
    return wanted


def compare(
    found: Mapping[str, StoredTensor], wanted: Wanted, unread: Collection[str] | None
) -> list[str]:
    """`unread` names the tensors of files that are already reported. None excuses them all."""
    missing = [] if unread is None else [n for n in wanted if n not in found and n not in unread]
    misshapen, mistyped = [], []
    for name, (shape, dtype) in wanted.items():
        if (entry := found.get(name)) is None:
            continue
        if entry.shape != shape:
            misshapen.append(f"{name} is {list(entry.shape)} where the config gives {list(shape)}")
        elif entry.dtype not in (FLOATS if dtype is None else (dtype,)):
            mistyped.append(f"{name} is {str(entry.dtype).removeprefix('torch.')}")
    faults = {
        "missing": missing,
        "extra": [name for name in found if name not in wanted],
        "misshapen": misshapen,
        "wrongly typed": mistyped,
    }
    return [
        f"{len(names)} {fault} tensor{'s' * (len(names) > 1)}: {some(names)}. Take the config and "
        "the weights from the same release."
        for fault, names in faults.items()
        if names
    ]
