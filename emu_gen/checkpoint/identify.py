"""Is this a model that we can run? If not, what is it? Loads no torch."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from emu_gen.checkpoint import adapter_config
from emu_gen.checkpoint.source import ModelSource, check_version, some
from emu_gen.errors import CheckpointError
from emu_gen.families import FAMILIES, flashar, u0
from emu_gen.families.catalog import GENERAL_MODEL, IMAGE_MODEL
from emu_gen.messages import Message, Option
from emu_gen.options import SCHEMES

CONFIG_FILE = "config.json"
FORMAT_VERSION = 2  # of the folders that `convert` writes
CONVERTED_TYPE = "emu-gen"  # their model_type, which no other loader knows
GGUF = Message(
    f"GGUF, which is for llama.cpp. Use {IMAGE_MODEL}, with ",
    Option("quantize", "int4"),
    " to shrink it.",
)

_USE_OURS = f"Use {IMAGE_MODEL} or {GENERAL_MODEL}."
_OLDER = f"is the older Emu3, whose network and stream differ from Emu3.5's. {_USE_OURS}"
_VQ = Message(
    "is a VQ network, not the model. Give it as ",
    Option("vq"),
    f", and {IMAGE_MODEL} as ",
    Option("model"),
    ".",
)
_OLDER_VOCABULARY = 184_622
_MAX_LAYERS = 1024
_WEIGHTS = ("model.", "model-", "pytorch_model")  # how the names of a model's weight files begin
_COUNTS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)
# The one value of each that the transformer computes. It is also what an absent key means.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "tie_word_embeddings": False,
    "partial_rotary_factor": 1,
}


def read_model_config(source: ModelSource) -> dict[str, Any]:
    """The content of `config.json`. Raises for a folder of another kind, and names the kind."""
    has_weights = any(name.startswith(_WEIGHTS) for name in source.files)
    if adapter_config.CONFIG_FILE in source.files and not has_weights:
        raise CheckpointError(
            f"{source.where()} is an adapter (LoRA), not a whole model. Give it as ",
            Option("lora"),
            ".",
        )
    if CONFIG_FILE not in source.files:
        raise CheckpointError(f"{source.where()} ", _without_config(source))
    config = source.read_json(CONFIG_FILE)
    if isinstance(shape := config.pop("backbone_config", None), dict):  # as FlashAR saves it
        config = shape | config
    if "emu_gen" in config:
        ours = config["emu_gen"]
        version = ours.get("format_version") if isinstance(ours, dict) else None
        check_version(source.where(), version, FORMAT_VERSION)
        if ours.get("quantize") not in (None, *SCHEMES):
            raise CheckpointError(
                f"{source.where(CONFIG_FILE)}: the scheme {ours.get('quantize')!r} is none of "
                f"{', '.join(SCHEMES)}. Convert the model again."
            )
        if ours.get("family") not in (None, *FAMILIES):
            raise CheckpointError(
                f"{source.where(CONFIG_FILE)}: the family {ours['family']!r} is unknown to this "
                "release. Upgrade emu-gen."
            )
    if kind := _other_kind(config, source):
        raise CheckpointError(f"{source.where()} ", kind)
    return config


def _without_config(source: ModelSource) -> str:
    files = source.files
    if gguf := _only_gguf(files):
        return gguf
    if "config.yaml" in files and "model.ckpt" in files:
        return _VQ
    if "model_index.json" in files:
        return f"is a diffusers pipeline, not Emu3.5. {_USE_OURS}"
    for pattern in ("*/", "snapshots/*/"):
        if inner := sorted(source.folder.glob(pattern + CONFIG_FILE)):
            folders = [str(path.parent) for path in inner if path.parent.name != "vq"]
            if folders:
                return f"has no {CONFIG_FILE}. Did you mean a folder inside it: {some(folders)}?"
    return f"has no {CONFIG_FILE}, so it is no model, or an unfinished one. {source.remedy()}"


def _only_gguf(files: Collection[str]) -> str | None:
    found = [name for name in files if name.lower().endswith(".gguf")]
    if found and not any(name.endswith(".safetensors") for name in files):
        return Message(f"holds {some(found, 1)}: ", GGUF)
    return None


def _is_diagonal(source: ModelSource) -> bool:
    from emu_gen.checkpoint.headers import read_contents  # which loads torch

    return flashar.has_vertical_branch(read_contents(source).entries)


def _other_kind(config: Mapping[str, Any], source: ModelSource) -> str | None:
    kind, files = str(config.get("model_type", "")).lower(), source.files
    if gguf := _only_gguf(files):
        return gguf
    if "ddconfig" in config or "ch_mult" in config:
        return _VQ
    if kind == "emu3" and (config.get("vocab_size") == _OLDER_VOCABULARY or "vq_config" in config):
        return _OLDER
    # A fine-tune that was saved through transformers calls itself Qwen3, whose network it has.
    is_tuned = kind == "qwen3" and ("emu3.tiktoken" in files or "boi_token_id" in config)
    if kind not in ("emu3", "emu3_flashar", u0.MODEL_TYPE, CONVERTED_TYPE) and not (
        is_tuned or _is_diagonal(source)
    ):
        what = f"model_type {config['model_type']!r}" if kind else "no model_type"
        return f"is an unrelated model ({what}), not Emu3.5. {_USE_OURS}"
    if packing := config.get("quantization_config"):
        packing = packing if isinstance(packing, dict) else {}
        is_bnb = packing.get("load_in_4bit") or packing.get("load_in_8bit")
        return _packed_by("bitsandbytes" if is_bnb else packing.get("quant_method", "another tool"))
    return None


def _packed_by(tool: str) -> str:
    return Message(
        f"is quantised with {tool}, whose layout is not read here. Use the released weights with ",
        Option("quantize", "int4"),
        ", int8 or fp8.",
    )


def kind_of_tensors(names: Collection[str]) -> str | None:
    """Names another kind of model from all its tensors' names, where the config does not."""
    if any(name.endswith((".absmax", ".SCB")) or "bitsandbytes" in name for name in names):
        return _packed_by("bitsandbytes")
    if any("q_proj.weight" in name for name in names) and not any("q_norm" in n for n in names):
        return _OLDER
    return None


def malformed_keys(config: Mapping[str, Any]) -> list[str]:
    """Faults that leave the network's shape unknown."""
    rope = config.get("rope_parameters") or config
    numbers = {key: config.get(key) for key in (*_COUNTS, "rms_norm_eps")}
    numbers["rope_theta"] = rope.get("rope_theta") if isinstance(rope, dict) else None
    problems = []
    if missing := [key for key, value in numbers.items() if value is None]:
        problems.append(f"has no {', '.join(missing)}. Download it again.")
    for key, value in numbers.items():
        kinds, noun = ((int,), "whole number") if key in _COUNTS else ((int, float), "number")
        if value is not None and not (type(value) in kinds and 0 < value < math.inf):
            problems.append(f"{key} must be a {noun} above 0, not {value!r}")
    if problems:
        return problems
    if config["num_attention_heads"] % config["num_key_value_heads"]:
        problems.append("num_attention_heads must be a multiple of num_key_value_heads")
    start = config.get("vertical_start_layer")
    if start is not None and not (type(start) is int and start <= config["num_hidden_layers"]):
        problems.append(f"vertical_start_layer must be one of the layers, not {start!r}")
    if config["head_dim"] % 2:
        problems.append("head_dim must be even")
    if config["num_hidden_layers"] > _MAX_LAYERS:
        problems.append(f"num_hidden_layers is above the limit of {_MAX_LAYERS}")
    return problems


def unsupported_keys(config: Mapping[str, Any]) -> list[str]:
    """Settings that we do not compute. The model would load, and give wrong results."""
    problems = [
        f"{key} is {config[key]!r}, and only {value!r} is supported"
        for key, value in _FIXED.items()
        if config.get(key) not in (None, value)
    ]
    for key in ("rope_scaling", "rope_parameters"):
        rope = config.get(key) or {}
        if isinstance(rope, dict):
            kind = rope.get("rope_type", rope.get("type", "default"))
            if kind == "default" and "factor" not in rope:
                continue
        problems.append(f"{key} is {rope!r}, and only unscaled RoPE is supported")
    return problems
