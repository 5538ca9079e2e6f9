"""Latents to pixels."""

from typing import cast

from torch import Tensor, nn

from vq_decoder.blocks import Head, Level, Middle, Upsample, conv3x3, group_norm
from vq_decoder.config import VQConfig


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
