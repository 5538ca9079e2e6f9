"""The whole network as an ordinary trainable module, under the released tensor names."""

from typing import Literal

import torch
from torch import Tensor, nn

from vq_decoder.codebook import Codebook
from vq_decoder.config import VQConfig, VQError
from vq_decoder.decoder import Decoder
from vq_decoder.encoder import Encoder

Part = Literal["encoder", "decoder"]


class VQModel(nn.Module):
    """The plain path, which every fast path of `Codec` is compared with."""

    def __init__(self, config: VQConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config)
        self.decoder = Decoder(config)
        self.quantize = Codebook(config.codebook_size, config.embed_dim)
        self.quant_conv = nn.Conv2d(config.z_channels, config.embed_dim, 1)
        self.post_quant_conv = nn.Conv2d(config.embed_dim, config.z_channels, 1)

    def encode(self, x: Tensor) -> Tensor:
        """[B, 3, H, W] in [-1, 1] -> codes [B, rows, columns]"""
        return self.quantize.search(self.quant_conv(self.encoder(x)))

    def decode(self, codes: Tensor) -> Tensor:
        """codes [B, rows, columns] -> [B, 3, H, W], nominally in [-1, 1]"""
        return self.decoder(self.post_quant_conv(self.quantize(codes).contiguous()))

    def layers(self, encode: bool) -> list[nn.Module]:
        """Every layer between the pixels and the codebook, in the order of running."""
        if encode:
            return [*self.encoder.layers(), self.quant_conv]
        return [self.post_quant_conv, *self.decoder.layers()]

    def part(self, only: Part | None) -> nn.Module:
        """The modules that one direction needs, or all of them."""
        if only is None:
            return self
        if only == "encoder":
            return nn.ModuleList([self.encoder, self.quant_conv, self.quantize])
        if only == "decoder":
            return nn.ModuleList([self.quantize, self.post_quant_conv, self.decoder])
        raise VQError(f"only must be 'encoder' or 'decoder', not {only!r}")


def hollow_model(config: VQConfig) -> VQModel:
    """Names and shapes, with no memory behind them."""
    with torch.device("meta"):
        return VQModel(config)


def random_model(config: VQConfig, device: str | torch.device) -> VQModel:
    """Seeded noise weights that keep activations near 1, made on the device."""
    model = hollow_model(config)
    generator = torch.Generator(device).manual_seed(0)
    tensors = {}
    for name, hollow in model.state_dict().items():
        noise = torch.empty(hollow.shape, device=device).uniform_(-1, 1, generator=generator)
        if name.endswith(".bias"):
            noise *= 0.1
        elif noise.dim() == 1:
            noise = 1 + 0.1 * noise
        elif noise.dim() == 4:
            noise *= (3 / noise[0].numel()) ** 0.5
        tensors[name] = noise
    model.load_state_dict(tensors, assign=True)
    return model


def from_pixels(pixels: Tensor) -> Tensor:
    """uint8 [B, H, W, 3] -> float32 [B, 3, H, W] in [-1, 1]"""
    return pixels.permute(0, 3, 1, 2).float().contiguous() / 127.5 - 1


def to_pixels(x: Tensor) -> Tensor:
    """[B, 3, H, W] in [-1, 1] -> uint8 [B, H, W, 3], truncated as BAAI does it."""
    levels = ((x.float() + 1) * 127.5).clamp(0, 255)
    return levels.to(torch.uint8).permute(0, 2, 3, 1).contiguous()
