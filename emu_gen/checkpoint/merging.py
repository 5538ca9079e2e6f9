"""Applies adapters while a model is read: merged into each tensor, or beside a quantised matrix."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from emu_gen.checkpoint import layout
from emu_gen.checkpoint.adapter import Adapter
from emu_gen.checkpoint.reader import Hook, Share
from emu_gen.model.adapted import AdaptedLinear
from emu_gen.model.placement import Placement
from emu_gen.model.transformer import Transformer

_CHUNK = 2**21  # weights that are held in float32 at a time
_RANK_MULTIPLE = 8  # tensor cores need it


def merge_hook(adapters: Sequence[Adapter]) -> Hook | None:
    return partial(_merge, adapters) if adapters else None


def merge_into(tensor: Tensor, adapters: Sequence[Adapter], share: Share, name: str) -> None:
    """`tensor` is this rank's share of our tensor `name`, on any device."""
    for block in share.blocks(name):
        _merge(adapters, block.source, block.within(tensor), block.rows, block.columns)


def _merge(
    adapters: Sequence[Adapter], name: str, block: Tensor, rows: slice, columns: slice
) -> None:
    """All the changes are summed in float32, so each weight is rounded once."""
    factors = _factors(adapters, name, rows, columns, block.device)
    replacing = [adapter for adapter in adapters if name in adapter.replacements]
    if factors is None and not replacing:
        return
    step = max(1, _CHUNK // block[0].numel())
    for start in range(0, len(block), step):
        stored = block[start : start + step]
        merged = stored.to(torch.float32, copy=True)
        for adapter in replacing:  # A scale moves the tensor that far towards the adapter's own.
            own = adapter.tensor(adapter.replacements[name])[rows][start : start + step]
            own = own[:, columns] if own.ndim == 2 else own
            merged.add_(own.to(merged) - stored, alpha=adapter.scale)
        if factors is not None:
            merged.addmm_(factors[0][start : start + step], factors[1])
        stored.copy_(merged)


def _factors(
    adapters: Sequence[Adapter], name: str, rows: slice, columns: slice, device: torch.device
) -> tuple[Tensor, Tensor] | None:
    """All the updates of a block of a released tensor, as one product in float32.

    Returns left [rows, rank] and right [rank, columns], or None if there is no update.
    """
    lefts, rights = [], []
    for adapter in adapters:
        if (update := adapter.updates.get(name)) is not None:
            a, b = (adapter.tensor(entry).to(device).float() for entry in (update.a, update.b))
            left, right = (a.T, b.T) if update.is_transposed else (b, a)
            lefts.append(left[rows] * (update.scaling * adapter.scale))
            rights.append(right[:, columns])
    return (torch.cat(lefts, dim=1), torch.cat(rights)) if lefts else None


def attach(
    adapters: Sequence[Adapter], model: Transformer, share: Share, placement: Placement
) -> None:
    """Puts the updates beside the matrices of a model that was stored quantised.

    A matrix has the same rank in every layer, padded with zeros, so one compiled layer serves all.
    """
    ranks = _ranks(adapters, share.recipes)
    for name in share.recipes:
        if rank := ranks.get(_kind(name)):
            base = model.get_submodule(path := model.matrix_path(name))
            adapted = AdaptedLinear.empty(base, share.own_shape(name), rank, placement)
            fill(adapted, adapters, share, name)
            model.set_submodule(path, adapted)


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
            ranks[_kind(name)] = max(ranks.get(_kind(name), 0), padded_rank(rank))
    return ranks


def padded_rank(rank: int) -> int:
    return rank + -rank % _RANK_MULTIPLE


def fill(adapted: AdaptedLinear, adapters: Sequence[Adapter], share: Share, name: str) -> None:
    """Writes the updates of this rank's share of our matrix `name`, and zeros around them."""
    a, b, used = adapted.a.zero_(), adapted.b.zero_(), 0
    for source, rows, columns, _, (row, column) in share.blocks(name):
        if factors := _factors(adapters, source, rows, columns, a.device):
            left, right = factors
            a[used : used + len(right), column : column + right.shape[1]] = right
            b[row : row + len(left), used : used + len(right)] = left
            used += len(right)
