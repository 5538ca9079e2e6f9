"""Adapters of noise: made by PEFT itself on transformers' Qwen3, or in its layout without it."""

import copy
import warnings

import torch

from emu_gen.checkpoint import layout
from tests.engines import checkpoint_of, qwen3

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def noise_adapter(model, rank=4, seed=0, targets=("_proj",), replaced=()):
    """A config and a state dict in PEFT's layout, for modules whose names end in these ways."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, (shape, _) in layout.released_tensors(checkpoint_of(model).config).items():
        module, made = name.removesuffix(".weight"), {}
        if module.endswith(targets) and "embed" in module:
            made = {"lora_embedding_A": (rank, shape[0]), "lora_embedding_B": (shape[1], rank)}
        elif module.endswith(targets):
            made = {"lora_A.weight": (rank, shape[1]), "lora_B.weight": (shape[0], rank)}
        if module.endswith(replaced):
            made["weight"] = shape
        for key, size in made.items():
            noise = torch.randn(size, generator=generator)
            tensors[f"base_model.model.{module}.{key}"] = 0.1 * noise + (len(size) == 1)
    return {"peft_type": "LORA", "r": rank, "lora_alpha": 6}, tensors


def save_adapter(model_folder, folder, seed=0, **config):
    """Returns PEFT's model, with noise in everything that the adapter holds."""
    from peft import LoraConfig, get_peft_model

    config = {"r": 4, "lora_alpha": 6, "target_modules": PROJECTIONS} | config
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(copy.deepcopy(qwen3(model_folder)), LoraConfig(**config))
        generator = torch.Generator().manual_seed(seed)
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if parameter.requires_grad:
                    parameter.mul_("lora_" not in name)
                    parameter.add_(0.05 * torch.randn(parameter.shape, generator=generator))
        model.save_pretrained(folder)
    return model.eval().requires_grad_(False)
