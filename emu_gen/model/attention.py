"""Plain attention over the cache.

It is the path of a CPU, a Mac and older cards, and what the kernels are checked against.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from emu_gen.model.cache import LayerCache
from emu_gen.model.devices import KINDS

INT8_BLOCK = 256  # slots that are widened at a time
LENGTH_STEP = 256  # what a length is rounded up to, on a device that pads attention
TILE_ROWS = 64  # query heads, over all its tokens, in one tile of the GPU kernel
PLAIN_TILE_ROWS = 1024  # the same for plain attention, where it bounds the size of the mask


class Span(NamedTuple):
    """Rows of a pass that are the next tokens of one sequence."""

    row: int  # the first of them
    rows: int
    start: int  # the sequence's first slot
    cached: int  # its tokens before these
    # Every row sees at least this many tokens. It is 0 in a causal span, and in a block of tokens
    # that all see each other it is the block's end.
    visible: int = 0
    # Whether a row is also blind to the tokens that have a later position, as in a wavefront.
    by_position: int = 0

    @property
    def length(self) -> int:
        """The tokens that the last row sees."""
        return max(self.cached + self.rows, self.visible)


def cut_into_tiles(spans: Sequence[Span], group: int, tile_rows: int = TILE_ROWS) -> list[Span]:
    """`group` is the number of query heads that share a key/value head."""
    most = max(1, tile_rows // group)
    return [
        span._replace(
            row=span.row + done, rows=min(most, span.rows - done), cached=span.cached + done
        )
        for span in spans
        for done in range(0, span.rows, most)
    ]


def without_cudnn(device: torch.device) -> AbstractContextManager[object]:
    """Torch prefers cuDNN's attention on some cards, and cuDNN plans anew for every length."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(others) if device.type == "cuda" else nullcontext()


def attend(spans: Sequence[Span], positions: Tensor, queries: Tensor, cache: LayerCache) -> Tensor:
    """queries [tokens, heads, head_size] -> [tokens, heads * head_size]. Padding rows get zeros.

    `positions` [slots] is `Cache.positions`.
    """
    grouped = queries.unflatten(1, (cache.keys.shape[0], -1))  # [tokens, kv_heads, group, size]
    result = grouped.new_zeros(grouped.shape)
    one = _attend_float if cache.key_scales is None else _attend_int8
    with without_cudnn(queries.device):
        for span in cut_into_tiles(spans, grouped.shape[2], PLAIN_TILE_ROWS):
            rows = slice(span.row, span.row + span.rows)
            q, mask = grouped[rows].permute(1, 2, 0, 3), _mask(span, positions)
            result[rows] = one(q, cache, span, mask).permute(2, 0, 1, 3)
    return result.flatten(1)


def _mask(span: Span, positions: Tensor) -> Tensor | None:
    """[rows, length]: the tokens that each row sees. None if every row sees them all."""
    if span.by_position:
        positions = positions[span.start : span.start + span.length]
        return (positions <= positions[span.cached :, None]).tril(span.cached)
    if span.rows == 1 or span.visible:
        return None
    return positions.new_ones((span.rows, span.length), dtype=torch.bool).tril(span.cached)


def _attend_float(q: Tensor, cache: LayerCache, span: Span, mask: Tensor | None) -> Tensor:
    """q and the result are [kv_heads, group, rows, head_size]."""
    length = span.length
    keys, values = (part[:, None, span.start : span.start + length] for part in cache[:2])
    if KINDS[q.device.type].pads_attention:
        keys, values, mask = _padded(keys, values, mask, span.rows)
    # The heads of a group are folded into the rows, so that they read the keys once. Expanding the
    # keys instead gives them a stride of 0, for which CUDA's efficient kernel misreads the mask.
    mask = None if mask is None else mask.repeat(q.shape[1], 1)
    folded = scaled_dot_product_attention(q.flatten(1, 2)[:, None], keys, values, mask)
    return folded.reshape(q.shape)


def _padded(
    keys: Tensor, values: Tensor, mask: Tensor | None, rows: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Contiguous, and with a mask to add. Metal's kernels have misread strides and bool masks."""
    heads, _, length, size = keys.shape
    padded = length + -length % LENGTH_STEP
    both = [keys.new_zeros(heads, 1, padded, size) for _ in range(2)]
    both[0][:, :, :length], both[1][:, :, :length] = keys, values
    seen = keys.new_zeros((rows, padded), dtype=torch.bool)
    seen[:, :length] = True if mask is None else mask
    return both[0], both[1], keys.new_zeros(seen.shape).masked_fill_(~seen, -torch.inf)


def _attend_int8(q: Tensor, cache: LayerCache, span: Span, mask: Tensor | None) -> Tensor:
    """A running softmax over blocks, so that no full-precision copy of the cache exists."""
    assert cache.key_scales is not None and cache.value_scales is not None
    flat = q.flatten(1, 2).float() * q.shape[-1] ** -0.5  # [kv_heads, group * rows, head_size]
    peak = flat.new_full((*flat.shape[:2], 1), -torch.inf)
    total, result = torch.zeros_like(peak), torch.zeros_like(flat)
    length = span.length
    for first in range(0, length, INT8_BLOCK):
        last = min(first + INT8_BLOCK, length)
        slots = slice(span.start + first, span.start + last)
        scores = flat @ cache.keys[:, slots].float().mT * cache.key_scales[:, None, slots]
        if mask is not None and (span.by_position or last > span.cached + 1):
            scores.unflatten(1, q.shape[1:3]).masked_fill_(~mask[:, first:last], -torch.inf)
        old_peak, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
        weights, decay = (scores - peak).exp(), (old_peak - peak).exp()
        total = total * decay + weights.sum(-1, keepdim=True)
        weights *= cache.value_scales[:, None, slots]
        result = result * decay + weights @ cache.values[:, slots].float()
    return (result / total).to(q.dtype).unflatten(1, q.shape[1:3])
