"""The makers' eager methods, written plainly on transformers' Qwen3, with our own weights."""

import copy
import inspect
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from emu_gen.bench.model import CODES, GUIDANCE
from emu_gen.checkpoint import layout
from emu_gen.checkpoint.qwen3 import as_released, empty_qwen3
from emu_gen.engine.methods.diagonal import rows_of
from emu_gen.model.attention import without_cudnn
from emu_gen.model.transformer import Transformer
from emu_gen.sizes import Grid


def _released_tensors(model: Transformer) -> dict[str, Tensor]:
    """Views of our own weights, since a card holds only one copy."""
    ours = ((name, model.get_buffer(name)) for name in layout.recipes(model.config))
    return as_released(model.config, ours)


def _cache_argument(module: Any) -> str:
    """Later releases of transformers renamed it."""
    return "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"


def _sample(conditional: Tensor, unconditional: Tensor, first_code: int, top_k: int) -> Tensor:
    """Both are scores [rows, vocab_size]. Returns ids [rows]."""
    scores = (unconditional + GUIDANCE * (conditional - unconditional))[:, first_code:]
    best, codes = scores.topk(min(top_k, scores.shape[1]))
    return first_code + codes.gather(1, torch.multinomial(best.softmax(1), 1))[:, 0]


class RasterBaseline:
    """BAAI's method: a separate unconditional pass, and the whole head."""

    def __init__(self, model: Transformer) -> None:
        self._first_code, self._device = model.config.first_code, model.norm.weight.device
        self._model = empty_qwen3(model.config).requires_grad_(False)
        self._model.load_state_dict(_released_tensors(model), assign=True)
        self._model.to(self._device)
        self._cache_name = _cache_argument(self._model)

    def logits(self, tokens: Sequence[int] | Tensor, cache: Any = None) -> tuple[Tensor, Any]:
        """After the last token: [vocab_size], and the cache."""
        ids = torch.as_tensor(tokens, device=self._device).view(1, -1)
        output = self._model(ids, use_cache=True, logits_to_keep=1, **{self._cache_name: cache})
        return output.logits[0, -1].float(), getattr(output, self._cache_name)

    @torch.inference_mode()
    def seconds(self, cached: Sequence[int], tokens: int) -> float:
        """To sample `tokens` after prompts of these two lengths. Forced ones cost a pass too."""
        with without_cudnn(self._device):  # Its planning for each length would flatter us.
            caches = [self.logits([0] * length)[1] for length in cached]
            token, began = self._next(0, caches), time.perf_counter()
            for _ in range(tokens):
                token = self._next(token, caches)
        return time.perf_counter() - began

    def _next(self, token: int, caches: list[Any]) -> int:
        cond, uncond = (self.logits([token], cache)[0].log_softmax(0)[None] for cache in caches)
        return int(_sample(cond, uncond, self._first_code, CODES.top_k))


class DiagonalBaseline:
    """FlashAR's method: both branches in one padded batch, and two whole heads for each."""

    def __init__(self, model: Transformer) -> None:
        self._ours, self._gates, self._device = model.config, model.gates, model.norm.weight.device
        tensors = _released_tensors(model)
        self._body = empty_qwen3(model.config).requires_grad_(False).model
        self._heads = tensors["horizontal_head.weight"], tensors["vertical_head.weight"]

        def assign(module: Any, prefix: str) -> None:
            own = {name: tensors[f"{prefix}.{name}"] for name in module.state_dict()}
            module.load_state_dict(own, assign=True)

        layers = list(self._body.layers)
        self._backbone, self._vertical = layers[: self._ours.layers], layers[self._ours.layers :]
        self._vertical_norm = copy.deepcopy(self._body.norm)
        assign(self._body.embed_tokens, "backbone.embed_tokens")
        assign(self._body.norm, "backbone.norm")
        assign(self._vertical_norm, "vertical_norm")
        for prefix, some in ("backbone.layers", self._backbone), ("vertical_block", self._vertical):
            for index, layer in enumerate(some):
                assign(layer, f"{prefix}.{index}")
        self._body.to(self._device)
        self._cache_name = _cache_argument(layers[0])

    def seconds(self, cached: Sequence[int], grid: Grid) -> float:
        """To sample a picture after prompts of these two lengths."""
        diagonals = self.diagonals([[0] * length for length in cached], grid, CODES.top_k)
        with without_cudnn(self._device):
            next(diagonals)  # with the prefill
            began = time.perf_counter()
            list(diagonals)
        return time.perf_counter() - began

    @torch.inference_mode()
    def diagonals(
        self, prefixes: Sequence[Sequence[int]], grid: Grid, top_k: int
    ) -> Iterator[list[int]]:
        """Each diagonal's ids, top row first. `prefixes` has the conditional one first."""
        from transformers import DynamicCache

        device, longest = self._device, max(map(len, prefixes))
        cache = DynamicCache(config=self._body.config)
        ids = torch.tensor([[*one, *[0] * (longest - len(one))] for one in prefixes], device=device)
        lengths = torch.tensor([len(one) for one in prefixes], device=device)
        positions = torch.arange(longest, device=device)
        seen = (positions < lengths[:, None])[:, None, None]  # [branches, 1, 1, keys]
        causal = seen & (positions <= positions[:, None])
        ends = self._run_backbone(ids, positions, causal, cache)
        left, above = (one[[0, 1], lengths - 1][:, None] for one in ends)
        gate = self._gates.corner(left[:, 0])[:, None]
        for diagonal in range(grid.rows + grid.columns - 1):
            rows = rows_of(grid, diagonal)
            scores = gate * linear(left, self._heads[0]) + (1 - gate) * linear(
                above, self._heads[1]
            )
            tokens = _sample(scores[0], scores[1], self._ours.first_code, top_k)
            yield tokens.tolist()
            if not (following := rows_of(grid, diagonal + 1)):
                return
            places = [row * grid.columns + diagonal - row for row in rows]
            positions = longest + torch.tensor(places, device=device)
            seen = pad(seen, (0, len(rows)), value=True)
            mask = seen.expand(-1, -1, len(rows), -1)
            states, fork = self._run_backbone(tokens.expand(2, -1), positions, mask, cache)
            below = self._run(self._vertical, fork, positions, mask[..., longest:], cache)
            # A code with one neighbour gets a stand-in for the other, and a gate of 0 or 1.
            left = states[:, [min(row, rows[-1]) - rows[0] for row in following]]
            above = self._vertical_norm(below)[:, [max(row - 1, 0) - rows[0] for row in following]]
            gate = self._gates.inside(left.flatten(0, 1), above.flatten(0, 1)).view(2, -1, 1)
            if following[0] == 0:
                gate[:, 0] = 1
            if following[-1] == diagonal + 1:
                gate[:, -1] = 0

    def _run_backbone(self, ids: Tensor, *context: Any) -> tuple[Tensor, Tensor]:
        """Its normed output, and the vertical layers' input: both [branches, tokens, width]."""
        start = self._ours.vertical_start
        fork = self._run(self._backbone[:start], self._body.embed_tokens(ids), *context)
        return self._body.norm(self._run(self._backbone[start:], fork, *context)), fork

    def _run(
        self, layers: Sequence[Any], x: Tensor, positions: Tensor, mask: Tensor, cache: Any
    ) -> Tensor:
        rotation = self._body.rotary_emb(x, positions[None])
        for layer in layers:
            x = layer(x, mask, position_embeddings=rotation, **{self._cache_name: cache})
        return x
