"""Random weights of a named shape, made on the device. They time a pass as real ones would."""

from dataclasses import replace

import torch
from torch import Tensor

import vq_decoder
from emu_gen.families.catalog import FLASHAR, U0_4B
from emu_gen.model.config import EMU35, ModelConfig
from emu_gen.model.linear import Dense, Linear, linear_from_stored, quantize
from emu_gen.model.placement import Placement
from emu_gen.model.transformer import Layer, RMSNorm, Transformer

_MEDIUM = ModelConfig(282_926, 131_072, 1024, 5120, 16, 16, 2, 128)
FLASH = "-flash"  # after a shape's name: the same backbone, made to decode diagonals
SHAPES = {
    "full": EMU35,
    "4b": U0_4B,
    "medium": _MEDIUM,
    "full-flash": FLASHAR,
    # One vertical layer to 16, as in the released models.
    "medium-flash": replace(_MEDIUM, vertical_layers=1, vertical_start=15, gate_width=128),
}
VQ = vq_decoder.EMU35


def random_model(config: ModelConfig, placement: Placement) -> Transformer:
    """Every layer has the same values in memory of its own, so quantising is done once."""
    generator = torch.Generator(placement.device).manual_seed(0)

    def noise(shape: tuple[int, ...], scale: float, dtype: torch.dtype) -> Tensor:
        weight = torch.empty(shape, dtype=dtype, device=placement.device)
        return weight.normal_(std=scale, generator=generator)

    def linears(shape: tuple[int, int], count: int, head: bool) -> list[Linear]:
        weight, scheme = noise(shape, shape[1] ** -0.5, placement.dtype), placement.quantize
        if scheme is None:
            return [Dense(weight), *(Dense(weight.clone()) for _ in range(count - 1))]
        parts = quantize(weight, scheme, head=head, device=placement.device)
        copies = ({name: part.clone() for name, part in parts.items()} for _ in range(count))
        return [linear_from_stored(copy, scheme, placement, head=head) for copy in copies]

    model = Transformer(config)
    for name, shape in config.head_shapes().items():
        model.add_module(name, *linears(shape, 1, head=True))
    model.embedding = noise((config.vocab_size, config.width), 1.0, placement.embedding_dtype)
    if placement.offload:
        model.embedding = model.embedding.cpu()
    layers = [module for module in model.modules() if isinstance(module, Layer)]
    for name, shape in config.layer_shapes().items():
        for layer, linear in zip(layers, linears(shape, len(layers), head=False), strict=True):
            layer.add_module(name, linear)
    if config.vertical_layers:
        for name, size in config.gate_shapes().items():
            setattr(model.gates, name, noise(size, size[-1] ** -0.5, placement.dtype))
    for norm in model.modules():
        if isinstance(norm, RMSNorm):
            norm.weight = torch.ones_like(
                norm.weight, dtype=placement.dtype, device=placement.device
            )
    if placement.kind.cuda_api:
        torch.cuda.empty_cache()
    return model.eval()
