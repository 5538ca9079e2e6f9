"""One rank's part of the transformer, with the exchanges that make the parts a whole."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from emu_gen.model.cache import Cache
from emu_gen.model.linear import Linear
from emu_gen.model.parallel import SPLIT_BY_INPUTS
from emu_gen.model.placement import Placement
from emu_gen.model.transformer import EAGER, Attend, Layer, LayerFunctions, Transformer
from emu_gen.parallel.collectives import gather, sum_over_ranks


def sends_best(top_k: int, head_rows: int) -> bool:
    """A rank's best scores take an id each, which pays only for under half of its rows."""
    return 2 * top_k < head_rows


class Summed(Linear):
    """A matrix of which each rank has some columns."""

    def __init__(self, own: Linear) -> None:
        super().__init__()
        self.own = own

    def forward(self, x: Tensor, partners: Tensor | None = None) -> Tensor:
        product: Tensor = self.own(x, partners).contiguous()
        sum_over_ranks(product)
        return product


class Shard(Transformer):
    """Only rank 0 gets whole logits. The others see their own, and -inf for the rest."""

    def __init__(self, part: Transformer, placement: Placement) -> None:
        """Takes over the tensors of `part`, which has the shapes of a `ShardConfig`."""
        super().__init__(part.config)
        self._rank, self._ranks = placement.rank, placement.ranks
        self.top_k = part.config.codebook_size  # no row of the coming pass samples among more
        self.embedding = part.embedding  # [vocab_size, width / ranks]
        if part.embedding.shape[1] == part.config.width:
            self.embedding = part.embedding.chunk(self._ranks, 1)[self._rank].contiguous()
        for name, module in part.named_children():
            self.add_module(name, module)
        for layer in [module for module in self.modules() if isinstance(module, Layer)]:
            for name in SPLIT_BY_INPUTS:
                layer.add_module(name, Summed(getattr(layer, name)))

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        slots: Tensor,
        partners: Tensor,
        cache: Cache,
        attend: Attend,
        functions: LayerFunctions = EAGER,
        attend_vertical: Attend | None = None,
    ) -> Tensor:
        """x [tokens, width / ranks]. Adding zeros joins the columns exactly."""
        own = x.shape[1]
        x = pad(x, (self._rank * own, (self._ranks - 1 - self._rank) * own))
        sum_over_ranks(x)
        return super().forward(
            x, positions, slots, partners, cache, attend, functions, attend_vertical
        )

    def matrix_path(self, name: str) -> str:
        """Inside any sum over the ranks, so that an adapter's update is summed too."""
        path = super().matrix_path(name)
        return f"{path}.own" if path.endswith(SPLIT_BY_INPUTS) else path

    def text_logits(self, hidden: Tensor) -> Tensor:
        # All of them, since the grammar's mask comes before top-k. It is one row a request.
        return self._join(self.text_head.logits(hidden))[:, : self.config.first_code]

    def code_logits(self, hidden: Tensor) -> Tensor:
        """The best `top_k` of all are among each rank's best, so the rest can count as -inf."""
        own, codes = self.code_head.logits(hidden), self.config.codebook_size
        if not sends_best(self.top_k, own.shape[1]):
            return self._join(own)[:, :codes]
        first = self._rank * own.shape[1]
        own[:, max(0, codes - first) :] = -torch.inf  # the head's padding
        scores, ids = own.topk(self.top_k, sorted=False)
        # [2, rows, top_k]: one message, with the scores' bits beside their ids.
        packed = torch.stack([scores.view(torch.int32), (ids + first).int()])
        bits, ids = torch.cat(gather(packed), dim=2)
        logits = own.new_full((len(own), self._ranks * own.shape[1]), -torch.inf)
        return logits.scatter_(1, ids.long(), bits.view(torch.float32))[:, :codes]

    def _join(self, own: Tensor) -> Tensor:
        parts = gather(own.contiguous())
        if self._rank:
            parts = [torch.full_like(own, -torch.inf)] * self._ranks
            parts[self._rank] = own
        return torch.cat(parts, dim=1)
