"""The whole network as an ordinary trainable module, under the released tensor names."""

from typing import Literal, cast

import torch
from einops import rearrange
from torch import Tensor, nn

from vq_decoder.blocks import Downsample, Head, Level, Middle, Upsample, conv3x3, group_norm
from vq_decoder.config import VQConfig, VQError

Part = Literal["encoder", "decoder"]

# Scores held at once: 64 MiB, where all of them would take 2 GiB for a 64x64 grid.
SCORES_AT_ONCE = 2**24


class Encoder(nn.Module):
    def __init__(self, config: VQConfig) -> None:
        super().__init__()
        widths = config.widths
        self.conv_in = conv3x3(3, config.ch)
        self.down = nn.ModuleList(
            Level(
                widths[level - 1] if level else config.ch,
                width,
                config.num_res_blocks,
                config.attends(level),
                Downsample if level < len(widths) - 1 else None,
            )
            for level, width in enumerate(widths)
        )
        self.mid = Middle(widths[-1])
        self.norm_out = group_norm(widths[-1])
        self.conv_out = conv3x3(widths[-1], config.z_channels)

    def layers(self) -> list[nn.Module]:
        """Every layer, in the order of running."""
        levels = [layer for level in self.down for layer in cast(Level, level).layers()]
        return [self.conv_in, *levels, *self.mid.layers(), Head(self.norm_out, self.conv_out)]

    def forward(self, x: Tensor) -> Tensor:
        """[B, 3, H, W] in [-1, 1] -> [B, z_channels, rows, columns]"""
        for layer in self.layers():
            x = layer(x)
        return x


class Decoder(nn.Module):
    def __init__(self, config: VQConfig) -> None:
        super().__init__()
        widths = config.widths
        self.conv_in = conv3x3(config.z_channels, widths[-1])
        self.mid = Middle(widths[-1])
        self.up = nn.ModuleList(
            Level(
                widths[min(level + 1, len(widths) - 1)],
                width,
                config.num_res_blocks + 1,
                config.attends(level),
                Upsample if level else None,
            )
            for level, width in enumerate(widths)
        )
        self.norm_out = group_norm(widths[0])
        self.conv_out = conv3x3(widths[0], 3)

    def layers(self) -> list[nn.Module]:
        """Every layer, in the order of running."""
        levels = [layer for level in reversed(self.up) for layer in cast(Level, level).layers()]
        return [self.conv_in, *self.mid.layers(), *levels, Head(self.norm_out, self.conv_out)]

    def forward(self, x: Tensor) -> Tensor:
        """[B, z_channels, rows, columns] -> [B, 3, H, W], nominally in [-1, 1]"""
        for layer in self.layers():
            x = layer(x)
        return x


class Codebook(nn.Module):
    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(torch.empty(size, width), freeze=False)
        # Drawing normal numbers on the meta device imports the compiler, which takes seconds.
        if not self.embedding.weight.is_meta:
            self.embedding.reset_parameters()

    @torch.no_grad()
    def search(self, latents: Tensor) -> Tensor:
        """[B, C, rows, columns] -> [B, rows, columns]

        A code is the row with the largest dot product, not the nearest row.
        """
        table = self.embedding.weight
        vectors = rearrange(latents, "b c h w -> (b h w) c")
        chunks = vectors.split(max(1, SCORES_AT_ONCE // len(table)))
        codes = torch.cat([(chunk @ table.T).argmax(1) for chunk in chunks])
        return codes.view(latents.shape[0], *latents.shape[2:])

    def forward(self, codes: Tensor) -> Tensor:
        """[B, rows, columns] -> [B, C, rows, columns]"""
        return self.embedding(codes).permute(0, 3, 1, 2)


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
