"""Pixels to latents."""

from typing import cast

from torch import Tensor, nn

from vq_decoder.blocks import Downsample, Head, Level, Middle, conv3x3, group_norm
from vq_decoder.config import VQConfig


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
