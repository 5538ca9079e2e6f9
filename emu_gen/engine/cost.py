"""A rough model of what a pass costs on each kind of device, for `--window auto`."""

import math

import torch

from emu_gen.engine.window import PassCost
from emu_gen.model.config import ModelConfig
from emu_gen.model.placement import Placement

_WEIGHT_BYTES = {"fp8": 1.0, "int8": 1.0, "int4": 0.55}

# Half-precision operations a byte read that matmuls can reach, from the makers' data sheets.
_OPERATIONS_A_BYTE = {(8, 0): 140, (8, 6): 70, (8, 9): 150, (9, 0): 220, (10, 0): 220, (12, 0): 110}


def pass_weights(config: ModelConfig) -> int:
    """The weights that a pass inside an image reads."""
    layer = sum(math.prod(shape) for shape in config.layer_shapes().values())
    return config.layers * layer + math.prod(config.head_shapes()["code_head"])


def pass_cost(config: ModelConfig, placement: Placement) -> PassCost:
    weights = pass_weights(config)
    read = weights * _WEIGHT_BYTES.get(placement.quantize or "", placement.dtype.itemsize)
    operations = 4 * weights  # two branches, a product and a sum each
    if not placement.on_gpu:
        rate = 80e9 if placement.dtype == torch.float32 and not placement.quantize else 40e9
        fixed = read / 20e9 + config.layers * 0.4e-3  # seconds
        return PassCost((operations / rate + config.codebook_size * 20e-9) / fixed)
    ratio = float(_OPERATIONS_A_BYTE.get(torch.cuda.get_device_capability(placement.device), 70))
    if placement.quantize == "fp8":
        ratio *= 2
    elif placement.quantize:
        ratio *= 0.6  # the weights are widened on the way
    elif placement.dtype == torch.float32:
        ratio /= 10
    return PassCost(operations / ratio / (read + config.layers * 50e6))  # kernel launches, as bytes
