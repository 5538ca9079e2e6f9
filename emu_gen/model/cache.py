"""Keys and values of all running sequences, in one pool of slots."""

from typing import NamedTuple

import torch
from torch import Tensor

from emu_gen.model.config import ModelConfig
from emu_gen.model.placement import Placement
from vq_decoder.memory import empty_cache

SCRATCH = 0  # the slot that padding rows write to. No sequence owns it
# In int8, a layer's keys for this many slots are 2 MiB, the unit that CUDA memory is allocated in.
STEP = 2048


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
        new = (new.float() / scale[..., None]).round().clamp(-127, 127)  # 128 would wrap around
    store[:, slots] = new.to(store.dtype)


def slot_bytes(config: ModelConfig, placement: Placement) -> int:
    """What one cached token costs."""
    size = config.head_size
    per_head = size + 4 if placement.kv_cache == "int8" else size * placement.dtype.itemsize
    return 2 * config.all_layers * config.kv_heads * per_head


def whole_steps(slots: int) -> int:
    """Rounded up to a size that the cache is allocated in."""
    return slots + -slots % STEP


class Cache:
    """A sequence owns a run of slots. Slots past its length hold anything and are never read."""

    def __init__(self, config: ModelConfig, placement: Placement, slots: int = 2) -> None:
        self._config, self._placement = config, placement
        self.slots = slots
        self.layers = [self._allocate(slots) for _ in range(config.all_layers)]
        # Of the token in each slot. A wavefront caches its tokens out of the stream's order.
        self.positions = torch.zeros(slots, dtype=torch.int32, device=placement.device)

    def _allocate(self, slots: int) -> LayerCache:
        config, placement = self._config, self._placement
        shape: tuple[int, ...] = (config.kv_heads, slots, config.head_size)
        parts = [(shape, placement.dtype)] * 2
        if placement.kv_cache == "int8":
            parts = [(shape, torch.int8)] * 2 + [(shape[:2], torch.float32)] * 2
        return LayerCache(*(torch.empty(s, dtype=d, device=placement.device) for s, d in parts))

    def resize(self, slots: int) -> None:
        """One layer at a time, so that the old pool and the new are never both whole."""
        self.slots = kept = min(self.slots, slots)  # all that is usable if memory runs out midway
        self.positions = torch.nn.functional.pad(self.positions[:kept], (0, slots - kept))
        device = self._placement.device
        for index in range(len(self.layers)):
            empty_cache(device)  # or the layer could be cut from a larger block, and pin it
            self.layers[index] = self._resized(self.layers[index], slots, kept)
        empty_cache(device)
        self.slots = slots

    def _resized(self, layer: LayerCache, slots: int, kept: int) -> LayerCache:
        resized = self._allocate(slots)
        for new, old in zip(resized, layer, strict=True):
            if new is not None and old is not None:
                new[:, :kept] = old[:, :kept]
        return resized

    def copy(self, source: int, target: int, length: int) -> None:
        """The two runs of slots may overlap."""
        for layer in (*self.layers, [self.positions[None]]):
            for part in layer:
                if part is not None:
                    part[:, target : target + length] = part[:, source : source + length].clone()
