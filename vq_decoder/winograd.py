"""3x3 convs on a CPU by Winograd's F(4x4, 3x3): 36 products for 16 pixels, in place of 144.

A CPU spends nearly all of a decode in these convs, and PyTorch computes them directly. The method
rounds more, by far less than a pixel level. That could still change a code, so only the decoder
uses it. The matrices are from Lavin and Gray's "Fast Algorithms for Convolutional Neural Networks".
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_KERNEL = [
    [1 / 4, 0, 0],
    [-1 / 6, -1 / 6, -1 / 6],
    [-1 / 6, 1 / 6, -1 / 6],
    [1 / 24, 1 / 12, 1 / 6],
    [1 / 24, -1 / 12, 1 / 6],
    [0, 0, 1],
]
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
_TILES_AT_ONCE = 128
# With fewer channels or pixels, the transforms cost more than they save.
_FEWEST_CHANNELS, _FEWEST_PIXELS = 256, 4096


def is_faster(layer: nn.Conv2d, height: int, breadth: int) -> bool:
    narrowest = min(layer.in_channels, layer.out_channels)
    return narrowest >= _FEWEST_CHANNELS and height * breadth >= _FEWEST_PIXELS


def scratch_values(layer: nn.Conv2d, breadth: int) -> int:
    """What `conv` holds besides its input and output: the kernel, and one band twice."""
    tiles = _band_rows(breadth) // 4 * -(-breadth // 4)
    return 36 * layer.in_channels * (layer.out_channels + 2 * tiles)


def _band_rows(breadth: int) -> int:
    """Rows of the picture that are transformed at once."""
    return 4 * max(1, 4 * _TILES_AT_ONCE // breadth)


def conv(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """`layer(x)` without the bias, for x [1, C, H, W] in channels-last float32."""
    _, _, height, breadth = x.shape
    # A transform applies to a tile's rows and to its columns, which one Kronecker product does.
    to_input, to_kernel, to_output = (
        torch.kron(matrix, matrix) for matrix in map(x.new_tensor, (_INPUT, _KERNEL, _OUTPUT))
    )
    kernel = to_kernel @ rearrange(layer.weight, "o i h w -> (h w) (o i)")
    kernel = kernel.view(36, layer.out_channels, layer.in_channels).mT
    pixels, out = x[0].permute(1, 2, 0), x.new_empty(height, breadth, layer.out_channels)
    down, across = _band_rows(breadth) // 4, -(-breadth // 4)  # tiles in a band
    for top in range(0, height, 4 * down):
        # The band's whole tiles, with a border of one pixel. Negative padding crops.
        band = F.pad(pixels, (0, 0, 1, 1 + -breadth % 4, 1 - top, top + 4 * down + 1 - height))
        band = rearrange(band.unfold(0, 6, 4).unfold(1, 6, 4), "y x c h w -> (h w) (y x c)")
        band = (to_input @ band).view(36, down * across, -1)
        band = torch.bmm(band, kernel).view(36, -1)  # the 36 products of each tile
        band = (to_output @ band).view(4, 4, down, across, -1)
        band = rearrange(band, "h w y x c -> (y h) (x w) c")
        out[top : top + 4 * down] = band[: height - top, :breadth]
    return out[None].permute(0, 3, 1, 2)
