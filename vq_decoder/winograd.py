"""3x3 convs on a CPU by Winograd's F(4x4, 3x3): 36 products for 16 pixels, in place of 144.

A CPU spends nearly all of a decode in these convs, and PyTorch computes them directly. The method
rounds more, which is far below a pixel level but could change a code, so only
the decoder uses it. The matrices are those of Lavin and Gray's "Fast Algorithms for Convolutional
Neural Networks".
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
# Transforming the pixels needs many channels to repay it, and the kernel many pixels.
_FEWEST_CHANNELS, _FEWEST_PIXELS = 256, 4096


def pays(layer: nn.Conv2d, height: int, breadth: int) -> bool:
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
    # Each transform applies to a tile's rows and to its columns: one product with its square.
    to_input, to_kernel, to_output = (
        torch.kron(matrix, matrix) for matrix in map(x.new_tensor, (_INPUT, _KERNEL, _OUTPUT))
    )
    kernel = to_kernel @ rearrange(layer.weight, "o i h w -> (h w) (o i)")
    kernel = kernel.view(36, layer.out_channels, layer.in_channels).mT
    out = x.new_empty(height, breadth, layer.out_channels)
    for top in range(0, height, _band_rows(breadth)):
        target = out[top : top + _band_rows(breadth)]
        end = top + len(target)
        # A border of one pixel, and zeros up to whole tiles.
        below = (end == height) + -len(target) % 4
        band = x[0, :, max(top - 1, 0) : end + 1].permute(1, 2, 0)
        band = F.pad(band, (0, 0, 1, 1 + -breadth % 4, int(top == 0), below))
        band = band.unfold(0, 6, 4).unfold(1, 6, 4)
        down, across = band.shape[:2]
        band = to_input @ rearrange(band, "y x c h w -> (h w) (y x c)")
        band = torch.bmm(band.view(36, down * across, -1), kernel)
        band = (to_output @ band.view(36, -1)).view(4, 4, down, across, -1)
        target.copy_(rearrange(band, "h w y x c -> (y h) (x w) c")[: len(target), :breadth])
    return out[None].permute(0, 3, 1, 2)
