"""Switchable adapters: read, checked and held in memory, so that a switch opens no file."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from emu_gen.checkpoint import locate
from emu_gen.checkpoint.adapter import Adapter, check_adapter, read_adapter
from emu_gen.checkpoint.adapter_config import CONFIG_FILE, STATE_DICT, WEIGHTS_FILE
from emu_gen.checkpoint.preflight import Checkpoint, with_adapters
from emu_gen.checkpoint.source import MemorySource, ModelSource, some
from emu_gen.errors import InputError
from emu_gen.io import values
from emu_gen.messages import Option
from emu_gen.model.config import ModelConfig
from emu_gen.options import ModelOptions, read_lora


@dataclass(frozen=True)
class AdapterSet:
    """Two are equal if their adapters have the same digests and scales. The empty one is false."""

    adapters: tuple[Adapter, ...] = field(default=(), compare=False, repr=False)
    config: ModelConfig | None = None  # of the model that they were checked against
    identity: tuple[tuple[str, float], ...] = ()

    @classmethod
    def of(cls, adapters: Sequence[Adapter], config: ModelConfig) -> "AdapterSet":
        identity = tuple((adapter.weights.digest, adapter.scale) for adapter in adapters)
        return cls(tuple(adapters), config if adapters else None, identity)

    def __bool__(self) -> bool:
        return bool(self.adapters)

    @cached_property
    def effective(self) -> tuple[Adapter, ...]:
        return tuple(adapter for adapter in self.adapters if adapter.scale)

    @property
    def records(self) -> list[dict[str, Any]]:
        """As pictures store them. The mark is there because a merged adapter rounds otherwise."""
        return [adapter.record | {"switched": True} for adapter in self.adapters]

    def on(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint with the words and the lag that these adapters add to its settings."""
        if not self.adapters:
            return checkpoint
        if checkpoint.config != self.config:
            raise InputError("these adapters were read for another model. Read them again.")
        both = checkpoint.adapters + self.adapters
        return replace(checkpoint, settings=with_adapters(checkpoint.settings, both))


NO_ADAPTERS = AdapterSet()


def read_adapter_set(given: Any, checkpoint: Checkpoint, options: ModelOptions) -> AdapterSet:
    """`given` is what `Pipeline.set_adapters` takes. `options` say how to reach the hub."""
    if isinstance(given, AdapterSet):
        given = given.adapters
    is_list = isinstance(given, list | tuple) and not _is_one(given)
    listed = given if is_list else [] if given is None else [given]
    adapters = tuple(one if isinstance(one, Adapter) else read_one(one, options) for one in listed)
    for adapter in adapters:
        check_adapter(adapter, checkpoint.name, checkpoint.config, checkpoint.scheme)
        _check_switchable(adapter, checkpoint)
    with_adapters(checkpoint.settings, checkpoint.adapters + adapters)  # Their lags must agree.
    return AdapterSet.of(adapters, checkpoint.config)


def _check_switchable(adapter: Adapter, checkpoint: Checkpoint) -> None:
    for merged in checkpoint.adapters:
        shared = [
            name for name in adapter.replacements if name in {*merged.updates, *merged.replacements}
        ]
        if shared and merged.scale and adapter.scale:
            raise InputError(
                f"{adapter.source.where()} replaces {some(shared)}, which would undo part of the "
                f"merged {merged.source.name}. Merge both with ",
                *(Option("lora"), ", or switch both."),
            )
    sums = (adapter.tensor(one).sum(dtype=torch.float32) for one in adapter.header.values())
    if not all(one.isfinite() for one in sums):
        raise InputError(
            f"{adapter.source.where()} holds numbers that are NaN or infinite. Its training "
            "diverged, so try a lower learning rate."
        )


def _is_one(given: list[Any] | tuple[Any, ...]) -> bool:
    """Whether it is a path and a scale, or a config and a state dict, and no list of adapters."""
    return len(given) > 1 and isinstance(given[1], int | float | Mapping)


def read_one(given: Any, options: ModelOptions) -> Adapter:
    if isinstance(given, list | tuple) and len(given) in (2, 3) and isinstance(given[1], Mapping):
        _, scale = values.read_value("adapters", (STATE_DICT, (*given, 1)[2]), read_lora)
        return read_adapter(_in_memory(given[0], given[1]), scale)
    if isinstance(given, Mapping):
        raise InputError("a state dict does not say its alpha. Give (config, state_dict).")
    name, scale = values.read_value("adapters", given, read_lora)
    return read_adapter(locate.open_source(name, "lora", options), scale)


def _in_memory(config: Any, tensors: Mapping[Any, Any]) -> ModelSource:
    """The files that PEFT would save, so the digest is that of the saved adapter too."""
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise InputError(
            f"an adapter's config is a LoraConfig or a dict, not {values.shown(config)}"
        )
    if not all(isinstance(k, str) and isinstance(one, Tensor) for k, one in tensors.items()):
        raise InputError("an adapter's state dict must hold a tensor under each name")
    if any(name.endswith("_proj.base_layer.weight") for name in tensors):
        raise InputError(
            "the state dict holds the model's own weights too. Give what PEFT's "
            "get_peft_model_state_dict returns."
        )
    copies = {name: one.detach().to("cpu", copy=True).contiguous() for name, one in tensors.items()}
    text = json.dumps(
        dict(config), default=lambda one: [*one] if isinstance(one, set) else str(one)
    )
    files = {CONFIG_FILE: text.encode(), WEIGHTS_FILE: save(copies, {"format": "pt"})}
    return MemorySource(STATE_DICT, {name: bytearray(data) for name, data in files.items()})
