"""BAAI's method: transformers' Qwen3, a separate unconditional pass, and the whole head."""

import inspect
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from emu_gen.bench.subject import CODES, GUIDANCE
from emu_gen.checkpoint import layout
from emu_gen.errors import InputError
from emu_gen.model.transformer import Transformer


def _released_tensors(model: Transformer) -> dict[str, Tensor]:
    """Views of our own weights, since a card holds only one copy. Only the head is joined anew."""
    pieces: dict[str, list[Tensor]] = {}
    for name, recipe in layout.recipes(model.config).items():
        tensor, row = model.get_buffer(name), 0
        for piece in recipe.pieces:
            pieces.setdefault(piece.source, []).append(tensor[row : row + len(piece.rows)])
            row += len(piece.rows)
    return {name: torch.cat(p) if len(p) > 1 else p[0] for name, p in pieces.items()}


class Baseline:
    def __init__(self, model: Transformer) -> None:
        try:
            from transformers import Qwen3Config, Qwen3ForCausalLM
        except ImportError:
            raise InputError("this needs transformers: pip install 'emu-gen[bench]'") from None
        self._first_code, ours = model.config.first_code, model.config
        self._device = model.norm.weight.device
        config = Qwen3Config(
            vocab_size=ours.vocab_size,
            hidden_size=ours.width,
            intermediate_size=ours.feed_forward,
            num_hidden_layers=ours.layers,
            num_attention_heads=ours.heads,
            num_key_value_heads=ours.kv_heads,
            head_dim=ours.head_size,
            rms_norm_eps=ours.eps,
            rope_theta=ours.rope_theta,
            max_position_embeddings=ours.max_positions,
        )
        with torch.device("meta"):
            self._model = Qwen3ForCausalLM(config).eval().requires_grad_(False)
        self._model.load_state_dict(_released_tensors(model), assign=True)
        self._model.model.rotary_emb = type(self._model.model.rotary_emb)(config)  # not on meta
        self._model.to(self._device)
        renamed = "cache" in inspect.signature(self._model.forward).parameters  # in later releases
        self._cache_name = "cache" if renamed else "past_key_values"

    def logits(self, tokens: Sequence[int] | Tensor, cache: Any = None) -> tuple[Tensor, Any]:
        """After the last token: [vocab_size], and the cache."""
        ids = torch.as_tensor(tokens, device=self._device).view(1, -1)
        output = self._model(ids, use_cache=True, logits_to_keep=1, **{self._cache_name: cache})
        return output.logits[0, -1].float(), getattr(output, self._cache_name)

    @torch.inference_mode()
    def seconds(self, cached: Sequence[int], tokens: int) -> float:
        """To sample `tokens` after prompts of these two lengths. Forced ones cost a pass too."""
        caches = [self.logits([0] * length)[1] for length in cached]
        token, began = self._next(0, caches), time.perf_counter()
        for _ in range(tokens):
            token = self._next(token, caches)
        return time.perf_counter() - began

    def _next(self, token: int, caches: list[Any]) -> int:
        cond, uncond = (self.logits([token], cache)[0].log_softmax(0) for cache in caches)
        scores = (uncond + GUIDANCE * (cond - uncond))[self._first_code :]
        best, codes = scores.topk(min(CODES.top_k, len(scores)))
        return self._first_code + int(codes[torch.multinomial(best.softmax(0), 1)])
