"""The whole network as an ordinary trainable module, under the released tensor names."""

import torch
from torch import Tensor, nn

from vq_decoder.codebook import Codebook
from vq_decoder.config import VQConfig
from vq_decoder.decoder import Decoder
from vq_decoder.encoder import Encoder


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


def from_pixels(pixels: Tensor) -> Tensor:
    """uint8 [B, H, W, 3] -> float32 [B, 3, H, W] in [-1, 1]"""
    return pixels.permute(0, 3, 1, 2).float().contiguous() / 127.5 - 1


def to_pixels(x: Tensor) -> Tensor:
    """[B, 3, H, W] in [-1, 1] -> uint8 [B, H, W, 3], truncated as BAAI does it."""
    levels = ((x.float() + 1) * 127.5).clamp(0, 255)
    return levels.to(torch.uint8).permute(0, 2, 3, 1).contiguous()
