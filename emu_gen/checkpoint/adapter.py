"""A PEFT adapter, checked against the model from its config and its header."""

import hashlib
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from emu_gen.checkpoint import layout
from emu_gen.checkpoint.adapter_config import (
    WEIGHTS_FILE,
    AdapterConfig,
    read_adapter_config,
    without_wrappers,
)
from emu_gen.checkpoint.headers import StoredTensor, read_header
from emu_gen.checkpoint.settings import read_settings
from emu_gen.checkpoint.source import MemorySource, ModelSource, some
from emu_gen.errors import CheckpointError
from emu_gen.families.catalog import KNOWN_MODELS
from emu_gen.messages import Option
from emu_gen.model.config import ModelConfig

log = logging.getLogger("emu_gen")

# PEFT leaves the adapter's name, such as `default`, out of the keys when it saves an adapter. A
# script that saves the model's own state dict keeps it.
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\.(?:"
    r"lora_(?P<half>[AB])(?:\.[^.]+)?\.weight"
    r"|lora_embedding_(?P<table_half>[AB])(?:\.[^.]+)?"
    r"|(?:base_layer\.|modules_to_save\.(?:[^.]+\.)?)?weight)"
)
_ADAPTER_NAME = re.compile(r"\.(?:lora_(?:embedding_)?[AB]|modules_to_save)\.(?!weight$)([^.]+)")


class LowRankUpdate(NamedTuple):
    """Adds `scaling * B @ A` to a matrix, or its transpose to an embedding table."""

    a: StoredTensor  # [rank, inputs]
    b: StoredTensor  # [outputs, rank]
    scaling: float  # PEFT's own, before the user's scale
    is_transposed: bool


@dataclass(frozen=True, eq=False)
class Weights:
    """An adapter's file in memory. Training may save over it while a model loads or serves."""

    data: bytearray = field(repr=False)
    digest: str


_held: WeakValueDictionary[str, Weights] = WeakValueDictionary()  # so that two scales share a copy


@dataclass(frozen=True, eq=False)
class Adapter:
    source: ModelSource
    scale: float
    config: AdapterConfig
    header: Mapping[str, StoredTensor] = field(repr=False)
    # Both are keyed by the name of the model's tensor.
    updates: Mapping[str, LowRankUpdate] = field(repr=False)
    replacements: Mapping[str, StoredTensor] = field(repr=False)  # from `modules_to_save`
    words: tuple[str, ...]  # what it teaches a model that knows only a list of words
    distilled_lag: int | None

    @property
    def lag(self) -> int | None:
        """The one that it implies."""
        return self.distilled_lag if self.scale else None

    @cached_property
    def weights(self) -> Weights:
        """Downloads them if need be."""
        data, where = self.source.read_whole(WEIGHTS_FILE), self.source.where(WEIGHTS_FILE)
        if (
            read_header(MemorySource(f"file {where}", {WEIGHTS_FILE: data}), WEIGHTS_FILE)
            != self.header
        ):
            raise CheckpointError(f"{where} was replaced while it was being read. Try again.")
        digest = self.config.digest(hashlib.sha256(data))
        return _held.setdefault(digest, Weights(data, digest))

    def tensor(self, entry: StoredTensor) -> Tensor:
        """A view, which must not be changed."""
        data = memoryview(self.weights.data)[entry.offset : entry.offset + entry.nbytes]
        return torch.frombuffer(data, dtype=entry.dtype).view(entry.shape)

    @cached_property
    def record(self) -> dict[str, Any]:
        """What pictures and batch folders store of it. It holds no local path."""
        return {"name": self.source.name, "digest": self.weights.digest, "scale": self.scale}

    def at(self, scale: float) -> "Adapter":
        """The same weights at another scale."""
        scaled = replace(self, scale=scale)
        vars(scaled)["weights"] = self.weights
        return scaled

    def release(self) -> None:
        """Frees the weights, once they are merged, and keeps their record."""
        vars(self)["record"] = self.record
        vars(self).pop("weights", None)


def read_adapter(source: ModelSource, scale: float) -> Adapter:
    config = read_adapter_config(source)
    if WEIGHTS_FILE not in source.files and "adapter_model.bin" in source.files:
        raise CheckpointError(
            f"{source.where()} has its weights as a pickle, and only safetensors are loaded. Save "
            "the adapter again with a current PEFT."
        )
    halves: dict[tuple[str, bool], dict[str, StoredTensor]] = {}
    replacements, unsupported = {}, []
    entries = read_header(source, WEIGHTS_FILE)
    if len(names := sorted({name for key in entries for name in _ADAPTER_NAME.findall(key)})) > 1:
        raise CheckpointError(
            f"{source.where(WEIGHTS_FILE)} holds several adapters: {some(names)}. Save each in a "
            "folder of its own, with PEFT's save_pretrained."
        )
    for key, entry in entries.items():
        if ".original_module." in key:  # the model's tensor, which `modules_to_save` replaces
            continue
        found = _KEY.fullmatch(without_wrappers(key))
        if found is None or ".lora_" in found["module"] or entry.dtype not in layout.FLOATS:
            unsupported.append(key)
        elif half := found["half"] or found["table_half"]:
            halves.setdefault((found["module"], found["half"] is None), {})[half] = entry
        else:
            replacements[f"{found['module']}.weight"] = entry
    if unsupported:
        raise CheckpointError(
            f"{source.where()} holds tensors that cannot be applied: {some(unsupported, 2)}. Merge "
            "the adapter into its model with PEFT, and give the result as ",
            Option("model"),
            ".",
        )
    if not halves and not replacements:
        raise CheckpointError(f"{source.where(WEIGHTS_FILE)} holds no tensors. Save it again.")
    updates = {
        f"{module}.weight": _update(source, config, module, pair, is_transposed)
        for (module, is_transposed), pair in halves.items()
    }
    own = read_settings(source)
    lag = lag if isinstance(lag := own.defaults.get("lag"), int) else None
    return Adapter(source, scale, config, entries, updates, replacements, own.words, lag)


def _update(
    source: ModelSource,
    config: AdapterConfig,
    module: str,
    pair: Mapping[str, StoredTensor],
    is_transposed: bool,
) -> LowRankUpdate:
    if len(pair) == 1:
        raise CheckpointError(
            f"{source.where()}: {module} has only one of lora_A and lora_B. Save the adapter again."
        )
    a, b, rank = pair["A"], pair["B"], config.rank_of(module)
    if not (len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1] == rank):
        raise CheckpointError(
            f"{source.where()}: the config gives {module} rank {rank}, and its matrices are "
            f"{list(a.shape)} and {list(b.shape)}. Take the config and the weights from one run."
        )
    return LowRankUpdate(a, b, config.scaling_of(module), is_transposed)


def check_adapter(adapter: Adapter, model: str, config: ModelConfig, scheme: str | None) -> None:
    """Raises unless all of it can be applied to the model, which is stored in `scheme`."""
    _check_shapes(adapter, config)
    quantised = [
        source
        for name, recipe in layout.recipes(config).items()
        for source, _ in recipe.pieces
        if scheme and layout.linear_name(name, recipe.shape) and source in adapter.replacements
    ]
    if quantised:
        raise CheckpointError(
            f"{adapter.source.where()} replaces {some(list(dict.fromkeys(quantised)))}, which "
            f"{model} stores in {scheme}. Give the released weights as ",
            Option("model"),
            ".",
        )
    released = [known.hub_id for known in KNOWN_MODELS]
    if (base := adapter.config.base_model) in released and model in released and base != model:
        log.warning("%s was trained on %s, not %s.", adapter.source.name, base, model)


def _check_shapes(adapter: Adapter, config: ModelConfig) -> None:
    shapes = {name: shape for name, (shape, _) in layout.released_tensors(config).items()}
    made = [(name, entry.shape) for name, entry in adapter.replacements.items()]
    for name, (a, b, _, is_transposed) in adapter.updates.items():
        made.append((name, (b.shape[0], a.shape[1])[:: -1 if is_transposed else 1]))
    misfits = [
        f"{name} is {list(shape)} in the adapter and {list(shapes[name])} in the model"
        if name in shapes
        else f"the model has no {name}"
        for name, shape in made
        if shapes.get(name) != shape
    ]
    if misfits:
        base = f" ({adapter.config.base_model})" if adapter.config.base_model else ""
        raise CheckpointError(
            f"{adapter.source.where()} is an adapter for another model: {some(misfits, 1)}. Give ",
            Option("model"),
            f" the one that it was trained on{base}.",
        )
