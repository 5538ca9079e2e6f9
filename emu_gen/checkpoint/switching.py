"""Changes the adapters of a loaded model, and reads none of its weights from disk."""

import math

import torch
from torch import Tensor

from emu_gen.checkpoint import layout, merging
from emu_gen.checkpoint.adapter_set import NO_ADAPTERS, AdapterSet
from emu_gen.checkpoint.reader import Share
from emu_gen.model.adapted import AdaptedLinear
from emu_gen.model.linear import Dense, LowBit, make_linear
from emu_gen.model.placement import Placement
from emu_gen.model.transformer import Transformer
from vq_decoder.memory import empty_cache

_PROBED_INPUTS = 256  # at a time


class Switcher:
    """LoRA updates run beside the matrices. Every matrix has buffers for them, of one rank, so
    that one compiled layer and its graphs serve every set that fits that rank.

    Other changes, to the embedding table or of a whole tensor, are merged in place. The original
    waits in host memory until they are switched off.
    """

    def __init__(self, model: Transformer, placement: Placement) -> None:
        self._model, self._placement = model, placement
        self.in_force: AdapterSet | None = NO_ADAPTERS  # None after a switch that failed
        self.rank = 0  # of the buffers
        self._adapted: dict[str, AdaptedLinear] = {}  # by the matrix's path in the model
        self._originals: list[tuple[Tensor, Tensor]] = []  # a tensor of the model, and its copy
        self.adapts_layers = False

    def use(self, adapters: AdapterSet) -> None:
        """A larger rank moves the buffers, so the graphs must go first."""
        self.in_force = None
        self._take_off()
        if adapters.config is not None:
            share = Share(adapters.config, self._placement.rank, self._placement.ranks)
            if (rank := rank_of(adapters)) > self.rank:
                self._allocate(share, rank)
            self._put_on(adapters, share)
        self.in_force = adapters

    def release(self) -> None:
        self.use(NO_ADAPTERS)
        self._adapted, self.rank = {}, 0

    def _take_off(self) -> None:
        """The base model then runs the very code that it would have run with no switch."""
        for path, adapted in self._adapted.items():
            self._model.set_submodule(path, adapted.base)
        self.adapts_layers = False
        while self._originals:
            Tensor.copy_(*self._originals[-1])
            self._originals.pop()

    def _allocate(self, share: Share, rank: int) -> None:
        self._adapted, self.rank, made = {}, 0, {}
        empty_cache(self._placement.device)
        for name, own_rank in _buffer_ranks(share.recipes, rank).items():
            base = self._model.get_submodule(path := self._model.matrix_path(name))
            made[path] = AdaptedLinear.empty(base, share.own_shape(name), own_rank, self._placement)
        self._adapted, self.rank = made, rank

    def _put_on(self, adapters: AdapterSet, share: Share) -> None:
        beside, in_place = _sort_changes(adapters, share.recipes)
        for name in in_place:
            self._merge(adapters, share, name)
        self.adapts_layers = not all(map(layout.is_head, beside))
        for name in _buffer_ranks(share.recipes, self.rank):
            if name in beside or (self.adapts_layers and not layout.is_head(name)):
                adapted = self._adapted[path := self._model.matrix_path(name)]
                merging.fill(adapted, adapters.effective if name in beside else (), share, name)
                self._model.set_submodule(path, adapted)

    def _merge(self, adapters: AdapterSet, share: Share, name: str) -> None:
        model = self._model
        if layout.linear_name(name, share.recipes[name].shape) is None:
            tensor = self._keep(model.get_buffer(name))
            # The gains of the keys and queries may have been folded, by powers of two.
            folded = getattr(model.get_submodule(name.rpartition(".")[0]), "folded", None)
            if folded is not None:
                tensor /= folded
            merging.merge_into(tensor, adapters.effective, share, name)
            if folded is not None:
                tensor *= folded
            return
        matrix = model.get_submodule(model.matrix_path(name))
        if isinstance(matrix, Dense):
            merging.merge_into(self._keep(matrix.weight), adapters.effective, share, name)
            return
        assert isinstance(matrix, LowBit)
        weight = _dequantised(matrix, share.own_shape(name))
        merging.merge_into(weight, adapters.effective, share, name)
        for part, new in make_linear(weight, self._placement, head=matrix.is_head).named_buffers():
            self._keep(matrix.get_buffer(part)).copy_(new)

    def _keep(self, tensor: Tensor) -> Tensor:
        self._originals.append((tensor, tensor.to("cpu", copy=True)))
        return tensor


def _dequantised(matrix: LowBit, shape: layout.Shape) -> Tensor:
    """Its product with the identity, since only that product knows how the weights are laid out."""
    weight = torch.empty(shape, dtype=matrix.dtype, device="cpu")
    multiply = matrix.logits if matrix.is_head else matrix
    for columns in torch.arange(shape[1]).split(_PROBED_INPUTS):
        x = torch.nn.functional.one_hot(columns, shape[1]).to(matrix.weight.device, matrix.dtype)
        weight[:, columns] = multiply(x).T.to("cpu", matrix.dtype)
    return weight


def _sort_changes(
    adapters: AdapterSet, recipes: dict[str, layout.Recipe]
) -> tuple[set[str], list[str]]:
    """Our tensors that get an update beside them, and those that are changed in place."""
    updated = {name for one in adapters.effective for name in one.updates}
    replaced = {name for one in adapters.effective for name in one.replacements}
    beside, in_place = set(), []
    for name, (shape, pieces, _) in recipes.items():
        sources = {piece.source for piece in pieces}
        if sources & replaced or (sources & updated and not layout.linear_name(name, shape)):
            in_place.append(name)
        elif sources & updated:
            beside.add(name)
    return beside, in_place


def rank_of(adapters: AdapterSet) -> int:
    """The largest rank of all the updates of one released matrix together."""
    ranks: dict[str, int] = {}
    for adapter in adapters.effective:
        for name, update in adapter.updates.items():
            if not update.is_transposed:
                ranks[name] = ranks.get(name, 0) + update.a.shape[0]
    return max(ranks.values(), default=0)


def _buffer_ranks(recipes: dict[str, layout.Recipe], rank: int) -> dict[str, int]:
    """For each of our matrices. One that fuses several holds the updates of them all."""
    return {
        name: merging.padded_rank(rank * len(pieces))
        for name, (shape, pieces, _) in recipes.items()
        if rank and layout.linear_name(name, shape)
    }


def added_weights(adapters: AdapterSet, placement: Placement) -> int:
    """How many weights a switch to these adapters adds to the memory of one rank's device."""
    if adapters.config is None:
        return 0
    share = Share(adapters.config, placement.rank, placement.ranks)
    ranks = _buffer_ranks(share.recipes, rank_of(adapters))
    buffers = sum(rank * sum(share.own_shape(name)) for name, rank in ranks.items())
    copied = [] if placement.kind.own_memory else _sort_changes(adapters, share.recipes)[1]
    return buffers + sum(math.prod(share.own_shape(name)) for name in copied)
