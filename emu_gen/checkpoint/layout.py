"""Which stored tensors make each of the transformer's."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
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
    side_by_side: bool = False  # in place of one below the other


_GATES = {
    "hidden": "hv_gate_mlp.0.weight",
    "weight": "hv_gate_mlp.2.weight",
    "bias": "hv_gate_mlp.2.bias",
    "corner_weight": "hv_gate_corner.weight",
    "corner_bias": "hv_gate_corner.bias",
}


def recipes(config: ModelConfig) -> dict[str, Recipe]:
    """Keyed by our names. The largest come first, so their temporary copies fit most easily."""
    c, heads = config, config.head_shapes()
    body, codes = "backbone" if c.vertical_layers else "model", range(c.first_code, c.vocab_size)
    found = {"embedding": _whole(f"{body}.embed_tokens", c.vocab_size, c.width)}
    if c.vertical_layers:
        pieces = tuple(Piece(f"{one}_head.weight", codes) for one in ("horizontal", "vertical"))
        found["code_head.weight"] = Recipe(heads["code_head"], pieces, side_by_side=True)
    else:
        for name, rows in {"text_head": range(c.first_code), "code_head": codes}.items():
            found[f"{name}.weight"] = Recipe(heads[name], (Piece("lm_head.weight", rows),))
    for index in range(c.layers):
        found |= _layer(c, f"layers.{index}", f"{body}.layers.{index}")
    for index in range(c.vertical_layers):
        found |= _layer(c, f"vertical.layers.{index}", f"vertical_block.{index}")
    if c.vertical_layers:
        found["vertical.norm.weight"] = _whole("vertical_norm", c.width)
        for name, shape in c.gate_shapes().items():
            found[f"gates.{name}"] = Recipe(shape, (Piece(_GATES[name], range(shape[0])),))
    return found | {"norm.weight": _whole(f"{body}.norm", c.width)}


def _layer(c: ModelConfig, ours: str, released: str) -> dict[str, Recipe]:
    attention, mlp, shapes = f"{released}.self_attn", f"{released}.mlp", c.layer_shapes()
    counts = {"q": c.heads, "k": c.kv_heads, "v": c.kv_heads}
    qkv = {f"{attention}.{part}_proj": n * c.head_size for part, n in counts.items()}
    gate_up = {f"{mlp}.{part}_proj": c.feed_forward for part in ("gate", "up")}
    parts = {
        "attention_norm": _whole(f"{released}.input_layernorm", c.width),
        "qkv": _stack(shapes["qkv"], qkv),
        "q_norm": _whole(f"{attention}.q_norm", c.head_size),
        "k_norm": _whole(f"{attention}.k_norm", c.head_size),
        "out": _whole(f"{attention}.o_proj", *shapes["out"]),
        "feed_forward_norm": _whole(f"{released}.post_attention_layernorm", c.width),
        "gate_up": _stack(shapes["gate_up"], gate_up),
        "down": _whole(f"{mlp}.down_proj", *shapes["down"]),
    }
    return {f"{ours}.{name}.weight": recipe for name, recipe in parts.items()}


def _stack(shape: Shape, sources: dict[str, int]) -> Recipe:
    return Recipe(shape, tuple(Piece(f"{s}.weight", range(n)) for s, n in sources.items()))


def _whole(source: str, *shape: int) -> Recipe:
    return _stack(shape, {source: shape[0]})


def with_vertical_branch(
    config: ModelConfig,
    start: int | None,
    found: Mapping[str, StoredTensor],
    unread: Collection[str],
) -> ModelConfig:
    """Adds what only a diagonal model's tensors say. `start` is its `vertical_start_layer`."""
    matches = (re.match(r"vertical(?:_block|\.layers)\.(\d{1,3})\.", n) for n in (*found, *unread))
    count = 1 + max((int(match[1]) for match in matches if match), default=0)
    gate = found.get(_GATES["hidden"]) or found.get("gates.hidden")
    return replace(
        config,
        vertical_layers=count,
        vertical_start=max(0, config.layers - count) if start is None or start < 0 else start,
        gate_width=gate.shape[0] if gate and gate.shape else max(64, config.width // 8),
    )


def linear_name(name: str, shape: Shape) -> str | None:
    """The `Linear` that our tensor `name` is the weight of, if any."""
    is_linear = len(shape) == 2 and not name.startswith(("embedding", "gates."))
    return name.removesuffix(".weight") if is_linear else None


def is_head(name: str) -> bool:
    return name.removesuffix(".weight").endswith("_head")


def released_tensors(config: ModelConfig) -> Wanted:
    wanted: Wanted = {}
    for shape, pieces, side_by_side in recipes(config).values():
        columns = (shape[1] // len(pieces),) if side_by_side else shape[1:]
        # The pieces of the head come in order, so the last one gives its length.
        wanted |= {source: ((rows.stop, *columns), None) for source, rows in pieces}
    return wanted


def count_parameters(config: ModelConfig) -> int:
    return sum(math.prod(shape) for shape, _ in released_tensors(config).values())


def converted_tensors(config: ModelConfig, scheme: str | None) -> Wanted:
    """A folder from `convert` has our names, and each matrix in the parts of its scheme."""
    wanted: Wanted = {}
    for name, (shape, _, _) in recipes(config).items():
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
