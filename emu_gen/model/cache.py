"""Keys and values of all running sequences, in one pool of slots."""

from typing import NamedTuple

import torch
from torch import Tensor

from emu_gen.model.config import ModelConfig
from emu_gen.model.placement import Placement

SCRATCH = 0  # the slot that padding rows write to. No sequence owns it


class LayerCache(NamedTuple):
    keys: Tensor  # [kv_heads, slots, head_size]
    values: Tensor
    key_scales: Tensor | None = None  # [kv_heads, slots] in float32, where the cache is int8
    value_scales: Tensor | None = None

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """slots [tokens]; keys and values [tokens, kv_heads, head_size]."""
        _write(self.keys, self.key_scales, slots, keys.transpose(0, 1))
        _write(self.values, self.value_scales, slots, values.transpose(0, 1))


def _write(store: Tensor, scales: Tensor | None, slots: Tensor, new: Tensor) -> None:
    if scales is not None:
        # A scale for each token and head, so that no other token can change how this one rounds.
        scale = new.float().abs().amax(-1).clamp_min(1e-12) / 127
        scales[:, slots] = scale
        new = (new.float() / scale[..., None]).round()
    store[:, slots] = new.to(store.dtype)


def slot_bytes(config: ModelConfig, placement: Placement) -> int:
    """What one cached token costs."""
    size = config.head_size
    per_head = size + 4 if placement.kv_cache == "int8" else size * placement.dtype.itemsize
    return 2 * config.layers * config.kv_heads * per_head


class Cache:
    """A sequence owns a run of slots. Slots past its length hold anything and are never read."""

    def __init__(self, config: ModelConfig, placement: Placement, slots: int = 2) -> None:
        self._config, self._placement = config, placement
        self.slots = slots
        self.layers = [self._allocate(slots) for _ in range(config.layers)]

    def _allocate(self, slots: int) -> LayerCache:
        config, placement = self._config, self._placement
        shape: tuple[int, ...] = (config.kv_heads, slots, config.head_size)
        parts = [(shape, placement.dtype)] * 2
        if placement.kv_cache == "int8":
            parts = [(shape, torch.int8)] * 2 + [(shape[:2], torch.float32)] * 2
        return LayerCache(*(torch.empty(s, dtype=d, device=placement.device) for s, d in parts))

    def grow(self, slots: int) -> None:
        """One layer at a time, so that the old pool and the new are never both whole."""
        for index in range(len(self.layers)):
            grown = self._allocate(slots)
            for new, old in zip(grown, self.layers[index], strict=True):
                if new is not None and old is not None:
                    new[:, : self.slots] = old[:, : self.slots]
            self.layers[index] = grown
        self.slots = slots

    def copy(self, source: int, target: int, length: int) -> None:
        for layer in self.layers:
            for part in layer:
                if part is not None:
                    part[:, target : target + length] = part[:, source : source + length]
