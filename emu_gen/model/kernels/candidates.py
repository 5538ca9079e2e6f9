"""The ways to multiply by an int8 or int4 matrix on a card, which `engine.race` chooses between.

All read the layout of `matmul`, so each number of rows can have its own winner.
"""

import json
from functools import cache

import torch
from torch import Tensor

from emu_gen.model.kernels import matmul
from emu_gen.model.kernels.matmul import Tile, card_of

# A race is run at each of these numbers of rows, and also decides for those just below it.
RACED_ROWS = (8, 16, 32, 64, 128, 256, 512, 2048)
DEQUANTISE, TORCH_INT4 = "dequantise then cuBLAS", "torch int4pack"
_OTHER_TILES = (
    *(Tile(8, 32, 2, 6), Tile(8, 128, 4, 4)),
    *(Tile(16, 32, 2, 6), Tile(16, 128, 4, 4)),
    *(Tile(32, 64, 4, 4), Tile(32, 128, 8, 4)),
    *(Tile(64, 64, 4, 4), Tile(64, 128, 8, 3)),
    *(Tile(128, 64, 4, 3), Tile(128, 128, 8, 2)),
)


def _name(tile: Tile) -> str:
    return "tile {}x{}, {} warps, {} stages".format(*tile)


_DEFAULT_TILES = *matmul.TILES, *matmul.NARROW_TILES, *matmul.AMD_TILES
_TILES = {_name(tile): tile for tile in (*_DEFAULT_TILES, *_OTHER_TILES)}


def default(x: Tensor, dtype: torch.dtype) -> str:
    card = card_of(x.device)
    # cuBLAS has tensor cores even where Triton has none, and is then several times as fast.
    if not card.has_tensor_cores and len(x) > 64 and dtype == x.dtype:
        return DEQUANTISE
    return _name(matmul.default_tile(x, card))


def entrants(x: Tensor, weight: Tensor, dtype: torch.dtype) -> list[str]:
    """The candidates that are worth timing for this product. The default comes first."""
    card, names = card_of(x.device), [default(x, dtype)]
    # The other tiles are sized for NVIDIA's cards, and on AMD's torch has another int4 layout.
    if card.has_tensor_cores and card.has_ptx:
        rows = matmul.default_tile(x, card).rows
        names += [_name(tile) for tile in _OTHER_TILES if tile.rows == rows]
        steps, words = weight.shape[1], weight.shape[3]
        is_int4_in_groups_of_128 = (x.shape[1] // steps, words) == (128, 32)
        if len(x) <= 16 and is_int4_in_groups_of_128 and x.dtype == dtype == torch.bfloat16:
            names.append(TORCH_INT4)
    if dtype == x.dtype and (len(x) >= 256 or not card.has_tensor_cores):
        names.append(DEQUANTISE)
    return list(dict.fromkeys(names))


def run(name: str, x: Tensor, weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    if name == DEQUANTISE:
        return matmul.dequantise_then_multiply(x, weight, scale, card_of(x.device))
    if name == TORCH_INT4:
        return _torch_int4(x, weight, scale)
    return matmul.matmul(x, weight, scale, dtype, card_of(x.device), _TILES[name])


def multiply(x: Tensor, weight: Tensor, scale: Tensor, dtype: torch.dtype, winners: str) -> Tensor:
    """`winners` is a JSON object that names a candidate for some of `RACED_ROWS`."""
    return run(_winner(winners, len(x)) or default(x, dtype), x, weight, scale, dtype)


@cache
def _winner(winners: str, rows: int) -> str | None:
    raced = next((raced for raced in RACED_ROWS if raced >= rows), RACED_ROWS[-1])
    return json.loads(winners).get(str(raced))


def _torch_int4(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """Torch takes a group's 128 levels to be in another order, so the inputs are put in that one.

    Plane p of word 8a + 2b + c is input 32p + 8a + 2b + c to us, and 32b + 8p + 2a + c to torch.
    """
    reordered = x.reshape(-1, 4, 4, 4, 2).permute(0, 3, 1, 2, 4).reshape(x.shape)
    packed = weight.view(torch.int32).view(*weight.shape[:2], 32, 4)
    return torch._weight_int4pack_mm(reordered, packed, 128, scale[..., None].view(torch.bfloat16))
