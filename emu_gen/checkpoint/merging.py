"""Applies adapters while a model is read: merged into each tensor, or beside a quantised matrix."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from emu_gen.checkpoint import layout
from emu_gen.checkpoint.adapter import Adapter
from emu_gen.checkpoint.reader import Hook, TensorReader, read_block, read_tensor
from emu_gen.model.adapted import AdaptedLinear
from emu_gen.model.placement import Placement
from emu_gen.model.transformer import Transformer

_CHUNK = 2**21  # weights that are held in float32 at a time
_RANK_MULTIPLE = 8  # tensor cores need it


def merge_hook(adapters: Sequence[Adapter]) -> Hook | None:
    return partial(_merge, adapters) if adapters else None


def _merge(
    adapters: Sequence[Adapter], name: str, block: Tensor, rows: slice, columns: slice
) -> None:
    """All the changes are summed in float32, so each weight is rounded once."""
    factors = _factors(adapters, name, rows, columns)
    replacing = [adapter for adapter in adapters if name in adapter.replacements]
    if factors is None and not replacing:
        return
    step = max(1, _CHUNK // block[0].numel())
    for start in range(0, len(block), step):
        stored = block[start : start + step]
        merged = stored.to(torch.float32, copy=True)
        for adapter in replacing:  # A scale moves the tensor that far towards the adapter's own.
            entry, corner = adapter.replacements[name], (rows.start + start, columns.start)
            own = read_block(torch.empty_like(merged), adapter.folder, entry, *corner)
            merged.add_(own - stored, alpha=adapter.scale)
        if factors is not None:
            merged.addmm_(factors[0][start : start + step], factors[1])
        stored.copy_(merged)


def _factors(
    adapters: Sequence[Adapter], name: str, rows: slice, columns: slice
) -> tuple[Tensor, Tensor] | None:
    """All the updates of a block of a released tensor, as one product in float32.

    Returns left [rows, rank] and right [rank, columns], or None if there is no update.
    """
    lefts, rights = [], []
    for adapter in adapters:
        if (update := adapter.updates.get(name)) is not None:
            a, b = (read_tensor(adapter.folder, entry).float() for entry in (update.a, update.b))
            left, right = (a.T, b.T) if update.is_transposed else (b, a)
            lefts.append(left[rows] * (update.scaling * adapter.scale))
            rights.append(right[:, columns])
    return (torch.cat(lefts, dim=1), torch.cat(rights)) if lefts else None


def attach(
    adapters: Sequence[Adapter], model: Transformer, reader: TensorReader, placement: Placement
) -> None:
    """Puts the updates beside the matrices of a model that was stored quantised.

    A matrix has the same rank in every layer, padded with zeros, so one compiled layer serves all.
    """
    ranks = _ranks(adapters, reader.recipes)
    for name in reader.recipes:
        if rank := ranks.get(_kind(name)):
            a, b = _fused_factors(adapters, reader, name)
            a, b = pad(a, (0, 0, 0, rank - len(a))), pad(b, (0, rank - len(a)))
            a, b = (one.to(placement.device, placement.dtype) for one in (a, b))
            owner = name.removesuffix(".weight")
            model.set_submodule(owner, AdaptedLinear(model.get_submodule(owner), a, b))


def attached_weights(adapters: Sequence[Adapter], recipes: dict[str, layout.Recipe]) -> int:
    """How many weights `attach` adds to a model with these tensors."""
    ranks = _ranks(adapters, recipes)
    return sum(ranks.get(_kind(name), 0) * sum(recipe.shape) for name, recipe in recipes.items())


def _kind(name: str) -> str:
    """`qkv` for `layers.3.qkv.weight`."""
    return name.removesuffix(".weight").rpartition(".")[2]


def _ranks(adapters: Sequence[Adapter], recipes: dict[str, layout.Recipe]) -> dict[str, int]:
    """For each kind of matrix, the largest rank that it has in any layer."""
    ranks: dict[str, int] = {}
    for name, recipe in recipes.items():
        if layout.linear_name(name, recipe.shape):
            updates = (one.updates.get(source) for source, _ in recipe.pieces for one in adapters)
            rank = sum(update.a.shape[0] for update in updates if update)
            ranks[_kind(name)] = max(ranks.get(_kind(name), 0), rank + -rank % _RANK_MULTIPLE)
    return ranks


def _fused_factors(
    adapters: Sequence[Adapter], reader: TensorReader, name: str
) -> tuple[Tensor, Tensor]:
    """A [rank, inputs] and B [outputs, rank] for this rank's share of one of our matrices."""
    outputs, inputs = reader.own_shape(name)
    a, b = torch.zeros(0, inputs), torch.zeros(outputs, 0)
    for source, rows, columns, _, (row, column) in reader.blocks(name):
        if factors := _factors(adapters, source, rows, columns):
            left, right = factors
            a = torch.cat([a, pad(right, (column, inputs - column - right.shape[1]))])
            b = torch.cat([b, pad(left, (0, 0, row, outputs - row - len(left)))], dim=1)
    return a, b
