"""A PEFT adapter's config, which gives each module's rank and scaling. Loads no torch."""

import hashlib
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from emu_gen.checkpoint.source import ModelSource, some
from emu_gen.errors import CheckpointError
from emu_gen.io import values
from emu_gen.messages import Message, Option

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
STATE_DICT = "state dict"  # the name of an adapter that came from no file

# The keys that are read below, that matter only in training, or whose effect shows in the names of
# the tensors. Any other key that is set is refused, so a variant that PEFT adds later is too.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("init_lora_weights", "base_model_name_or_path", "revision", "task_type", "auto_mapping"),
    *("peft_version", "inference_mode", "runtime_config", "lora_dropout", "eva_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "fan_in_fan_out", "ensure_weight_tying"),
    *("megatron_core", "qalora_group_size"),
}
# The others, such as PiSSA and LoftQ, also rewrite the base weights.
_PLAIN_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
# Those of DistributedDataParallel, torch.compile, gradient checkpointing and FSDP.
_WRAPPERS = re.compile(r"(^module|\b_orig_mod|\b_(checkpoint|fsdp)_wrapped_module)\\?\.")


@dataclass(frozen=True)
class AdapterConfig:
    rank: int
    alpha: float
    is_rank_stabilised: bool
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]
    base_model: str

    def rank_of(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.rank))

    def scaling_of(self, module: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, module, self.alpha), self.rank_of(module)
        return alpha / (math.sqrt(rank) if self.is_rank_stabilised else rank)

    def digest(self, weights: "hashlib._Hash") -> str:
        """From the SHA-256 of the weights' file and the scaling, so a renamed copy has the same."""
        scaling = [float(self.alpha), self.is_rank_stabilised, self.alpha_pattern]
        weights.update(json.dumps(scaling).encode())
        return weights.hexdigest()[:16]


def _by_pattern(patterns: Mapping[str, float], module: str, default: float) -> float:
    """As in PEFT, the first regular expression that matches the end of the name wins."""
    for pattern, value in patterns.items():
        if re.match(rf"(.*\.)?({without_wrappers(pattern)})$", module):
            return value
    return default


def without_wrappers(name: str) -> str:
    """A tensor's name, or a pattern for it, less what torch's wrappers added in training."""
    return _WRAPPERS.sub("", name)


def adapter_folder(name: str) -> str:
    """Either file of an adapter stands for the folder that holds both. Other names stay."""
    path = values.path(name)
    is_its_file = path.name in (CONFIG_FILE, WEIGHTS_FILE) and os.path.isfile(path)  # noqa: PTH113
    return str(path.absolute().parent) if is_its_file else name


def read_adapter_config(source: ModelSource) -> AdapterConfig:
    if CONFIG_FILE not in source.files:
        raise CheckpointError(f"{source.where()} ", _without_config(source))
    where, raw = source.where(CONFIG_FILE), source.read_json(CONFIG_FILE)
    if (kind := raw.get("peft_type")) != "LORA":
        raise CheckpointError(f"{where}: peft_type is {kind!r}, and only LORA is supported.")
    unsupported = [key for key, value in raw.items() if value and key not in _UNDERSTOOD]
    if (initialisation := raw.get("init_lora_weights")) not in _PLAIN_INITIALISATIONS:
        unsupported.insert(0, f"init_lora_weights={initialisation!r}")
    if unsupported:
        raise CheckpointError(
            f"{where} sets {some(unsupported)}, and only plain LoRA is supported. Merge the "
            "adapter into its model with PEFT, and give the result as ",
            Option("model"),
            ".",
        )
    try:
        return AdapterConfig(
            _number("r", raw.get("r", 8), is_rank=True),
            _number("lora_alpha", raw.get("lora_alpha", 8), is_rank=False),
            bool(raw.get("use_rslora")),
            _patterns("rank_pattern", raw, is_rank=True),
            _patterns("alpha_pattern", raw, is_rank=False),
            str(raw.get("base_model_name_or_path") or ""),
        )
    except ValueError as error:
        raise CheckpointError(f"{where}: {error}. Save the adapter again.") from None


def read_digest(source: ModelSource) -> str:
    """What `Adapter.record` would have as its digest, without holding the weights in memory."""
    config, path = read_adapter_config(source), source.fetch([WEIGHTS_FILE]) / WEIGHTS_FILE
    try:
        with path.open("rb") as file:
            return config.digest(hashlib.file_digest(file, "sha256"))
    except OSError as error:
        where = source.where(WEIGHTS_FILE)
        raise CheckpointError(f"{where} cannot be read: {error.strerror}") from error


def _without_config(source: ModelSource) -> str:
    if "config.json" in source.files:
        return Message("is a whole model, not an adapter. Give it as ", Option("model"), ".")
    if inner := sorted(str(path.parent) for path in source.folder.glob(f"*/{CONFIG_FILE}")):
        return f"has no {CONFIG_FILE}. Did you mean a folder inside it: {some(inner)}?"
    return f"has no {CONFIG_FILE}, so it is no PEFT adapter, or an unfinished one."


def _number(key: str, value: Any, is_rank: bool) -> Any:
    if is_rank and not (type(value) is int and value > 0):
        raise ValueError(f"{key} must be a whole number above 0, not {value!r}")
    if type(value) not in (int, float) or not math.isfinite(value):
        raise ValueError(f"{key} must be a number, not {value!r}")
    return value


def _patterns(key: str, raw: Mapping[str, Any], is_rank: bool) -> dict[str, Any]:
    if not isinstance(patterns := raw.get(key) or {}, dict):
        raise ValueError(f"{key} must hold keys and values, not {patterns!r}")
    for pattern in patterns:
        try:
            re.compile(f"({pattern})")
        except re.error as error:
            raise ValueError(f"{key}: {pattern!r} is no regular expression ({error})") from None
    return {pattern: _number(key, value, is_rank) for pattern, value in patterns.items()}
