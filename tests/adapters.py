"""Adapters that PEFT itself makes and saves, on transformers' Qwen3."""

import copy
import warnings

import torch

from tests.engines import qwen3

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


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
