"""The layers that the encoder and the decoder are made of. All take and give [B, C, H, W]."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from vq_decoder.config import EPSILON, GROUPS

_QUERIES_AT_ONCE = 4096


def group_norm(width: int) -> nn.GroupNorm:
    return nn.GroupNorm(GROUPS, width, eps=EPSILON)


def conv3x3(width_in: int, width_out: int) -> nn.Conv2d:
    return nn.Conv2d(width_in, width_out, 3, padding=1)


class Residual(nn.Module):
    def __init__(self, width_in: int, width_out: int) -> None:
        super().__init__()
        self.norm1 = group_norm(width_in)
        self.conv1 = conv3x3(width_in, width_out)
        self.norm2 = group_norm(width_out)
        self.conv2 = conv3x3(width_out, width_out)
        self.nin_shortcut = nn.Conv2d(width_in, width_out, 1) if width_in != width_out else None

    def forward(self, x: Tensor) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x)))
        h = self.conv2(F.silu(self.norm2(h)))
        return h + (x if self.nin_shortcut is None else self.nin_shortcut(x))


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One head as wide as the channels, over all positions."""
    rows = q.shape[2]
    # The fused kernels need the channels adjacent, and fall back to a quadratic one otherwise.
    q, k, v = (rearrange(t, "b c h w -> b 1 (h w) c").contiguous() for t in (q, k, v))
    # A fixed number of queries at a time keeps memory linear whichever kernel is chosen.
    parts = [F.scaled_dot_product_attention(part, k, v) for part in q.split(_QUERIES_AT_ONCE, 2)]
    del q, k, v
    return rearrange(torch.cat(parts, 2), "b 1 (h w) c -> b c h w", h=rows)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = group_norm(width)
        self.q = nn.Conv2d(width, width, 1)
        self.k = nn.Conv2d(width, width, 1)
        self.v = nn.Conv2d(width, width, 1)
        self.proj_out = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        return x + self.proj_out(attend(self.q(h), self.k(h), self.v(h)))


class Downsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.pad(x, (0, 1, 0, 1)))


class Upsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = conv3x3(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.interpolate(x, scale_factor=2.0, mode="nearest"))


class Head(nn.Module):
    """Norm, SiLU, conv: the end of both networks, which own its weights under their own names."""

    def __init__(self, norm: nn.GroupNorm, conv: nn.Conv2d) -> None:
        super().__init__()
        self.norm, self.conv = norm, conv

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.silu(self.norm(x)))


class Middle(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.block_1 = Residual(width, width)
        self.attn_1 = Attention(width)
        self.block_2 = Residual(width, width)

    def layers(self) -> list[nn.Module]:
        return [self.block_1, self.attn_1, self.block_2]


class Level(nn.Module):
    """The blocks at one resolution, and the step to the next."""

    def __init__(
        self,
        width_in: int,
        width: int,
        blocks: int,
        attends: bool,
        resample: type[Downsample | Upsample] | None,
    ) -> None:
        super().__init__()
        self.block = nn.ModuleList(Residual(width if i else width_in, width) for i in range(blocks))
        self.attn = nn.ModuleList(Attention(width) for _ in range(blocks if attends else 0))
        self.downsample = Downsample(width) if resample is Downsample else None
        self.upsample = Upsample(width) if resample is Upsample else None

    def layers(self) -> list[nn.Module]:
        layers: list[nn.Module | None] = []
        for index, block in enumerate(self.block):
            layers += [block, self.attn[index] if self.attn else None]
        return [layer for layer in (*layers, self.downsample, self.upsample) if layer is not None]
