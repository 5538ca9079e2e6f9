"""Attention over the cache in Triton, for prefill and for every decoding method alike.

A tile is a few tokens of one sequence with all the query heads of one key/value head, so keys are
read once a tile. Its context is cut into splits, which keeps every multiprocessor busy when there
are few tiles. Lengths come from a tensor: one captured graph serves any context, and costs only
the part that is used.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from emu_gen.model.attention import TILE_ROWS
from emu_gen.model.cache import LayerCache
from emu_gen.model.devices import KINDS, shared_memory

MAX_SPLITS = 16
MOST_RESIDENT = 2  # blocks whose registers fit in a multiprocessor
RESERVED_MEMORY = 1024  # bytes of shared memory that CUDA takes for each block


@triton.jit(do_not_specialize=["slots", "tokens"], do_not_specialize_on_alignment=["tiles"])
def attend_split(  # type: ignore[no-untyped-def]
    queries,  # [tokens, KV_HEADS, GROUP, SIZE]
    keys,  # [KV_HEADS, slots, SIZE]
    values,
    key_scales,  # [KV_HEADS, slots]
    value_scales,
    positions,  # [slots]
    tiles,  # [tiles, 6]: a Span each
    parts,  # [splits, tokens, KV_HEADS, GROUP, SIZE]
    log_sums,  # [splits, tokens, KV_HEADS, GROUP]
    slots,
    tokens,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    INT8: tl.constexpr,
):
    tile, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    tiles += 6 * tile
    row = tl.load(tiles)
    count = tl.load(tiles + 1).to(tl.int32)
    positions += tl.load(tiles + 2)
    start = tl.load(tiles + 2) + head.to(tl.int64) * slots
    cached = tl.load(tiles + 3).to(tl.int32)
    seen_by_all = tl.load(tiles + 4).to(tl.int32)
    by_position = tl.load(tiles + 5).to(tl.int32)

    token, member = tl.arange(0, ROWS) // GROUP, tl.arange(0, ROWS) % GROUP
    live = token < count
    place = ((row + token) * KV_HEADS + head) * GROUP + member
    lanes = tl.arange(0, SIZE)
    q = tl.load(queries + place[:, None] * SIZE + lanes, mask=live[:, None], other=0.0)

    length = tl.maximum(cached + count, seen_by_all)
    seen = tl.maximum(cached + token + 1, seen_by_all)  # by each row
    # Each row's position, or one that hides nothing.
    own = tl.load(positions + cached + token, mask=token < count * by_position, other=2**31 - 1)
    share = tl.cdiv(tl.cdiv(length, tl.num_programs(2)), BLOCK) * BLOCK
    last = tl.minimum((split + 1) * share, length)
    # Finite, so that a row which sees nothing in this split gives zeros and not NaN.
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, SIZE], tl.float32)
    keys += start * SIZE
    values += start * SIZE
    for first in range(split * share, last, BLOCK):
        within = tl.arange(0, BLOCK)
        index = first + within
        used = index < last
        # Here and in the mask, using `index` would take more registers than a thread has.
        offsets = within[:, None] * SIZE + lanes
        k = tl.load(keys + first * SIZE + offsets, mask=used[:, None], other=0).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if INT8:
            scores *= tl.load(key_scales + start + index, mask=used, other=0.0)[None, :]
        theirs = tl.load(positions + index, mask=used, other=0)
        visible = within[None, :] < (seen - first)[:, None]
        visible &= theirs[None, :] <= own[:, None]
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
        if INT8:
            weights *= tl.load(value_scales + start + index, mask=used, other=0.0)[None, :]
        v = tl.load(values + first * SIZE + offsets, mask=used[:, None], other=0).to(q.dtype)
        result = tl.dot(weights.to(q.dtype), v, result * decay[:, None], input_precision="ieee")

    total = tl.maximum(total, 1e-30)
    place += split.to(tl.int64) * tokens * (KV_HEADS * GROUP)
    tl.store(parts + place[:, None] * SIZE + lanes, result / total[:, None], mask=live[:, None])
    tl.store(log_sums + place, peak + tl.log2(total), mask=live)


@triton.jit(do_not_specialize=["splits"])
def join_splits(  # type: ignore[no-untyped-def]
    parts,  # [splits, tokens * heads, SIZE]
    log_sums,  # [splits, tokens * heads]
    result,  # [tokens * heads, SIZE]
    splits,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
):
    place = tl.program_id(0).to(tl.int64)
    split, lanes = tl.arange(0, SPLITS), tl.arange(0, SIZE)
    places, used = split.to(tl.int64) * tl.num_programs(0) + place, split < splits
    logs = tl.load(log_sums + places, mask=used, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    part = tl.load(parts + places[:, None] * SIZE + lanes, mask=used[:, None], other=0.0)
    joined = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(result + place * SIZE + lanes, joined.to(result.dtype.element_ty))


def _settings(
    dtype: torch.dtype, heads: int, kv_heads: int, size: int, int8: bool
) -> dict[str, Any]:
    """Within the shared memory of the smallest supported cards: NVIDIA's 99 KiB, and AMD's 64."""
    shape = {"KV_HEADS": kv_heads, "GROUP": heads // kv_heads, "SIZE": size, "INT8": int8}
    if dtype == torch.float32:
        return shape | {"ROWS": TILE_ROWS, "BLOCK": 32, "num_warps": 8, "num_stages": 1}
    if not KINDS["cuda"].ptx:  # With a larger block, a Radeon spills far more registers.
        return shape | {"ROWS": TILE_ROWS, "BLOCK": 32, "num_warps": 4, "num_stages": 2}
    # With two stages, each turn of the loop would wait for all its loads. Three prefetch them.
    return shape | {"ROWS": TILE_ROWS, "BLOCK": 64, "num_warps": 4, "num_stages": 3}


@cache
def resident_blocks(
    device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, size: int, int8: bool
) -> int:
    """The blocks that a multiprocessor runs at once, by the compiled kernel's shared memory."""
    if device.type != "cuda":  # the interpreter has none
        return MOST_RESIDENT
    stored, scales = (torch.int8, torch.float32) if int8 else (dtype, None)
    inputs = dtype, stored, stored, scales, scales, torch.int32, torch.int64
    pointers = *inputs, torch.float32, torch.float32
    settings = _settings(dtype, heads, kv_heads, size, int8)
    kernel = attend_split.warmup(*pointers, 0, 0, 1.0, grid=(1,), **settings)
    fitting = shared_memory(device) // (kernel.metadata.shared + RESERVED_MEMORY)
    return max(1, min(MOST_RESIDENT, fitting))


def count_splits(tiles: int, kv_heads: int, wave: int) -> int:
    """As many as fit in one `wave`, the number of blocks that the card runs at once."""
    return max(1, min(MAX_SPLITS, wave // (tiles * kv_heads)))


def attend(
    tiles: Tensor, multiprocessors: int, positions: Tensor, queries: Tensor, cache: LayerCache
) -> Tensor:
    """queries [tokens, heads, size] -> [tokens, heads * size]. Padding rows hold anything."""
    tokens, heads, size = queries.shape
    kv_heads, slots, _ = cache.keys.shape
    variant = queries.dtype, heads, kv_heads, size, cache.key_scales is not None
    wave = multiprocessors * resident_blocks(queries.device, *variant)
    splits = count_splits(len(tiles), kv_heads, wave)
    parts = queries.new_empty((splits, tokens, heads, size), dtype=torch.float32)
    log_sums = queries.new_empty((splits, tokens, heads), dtype=torch.float32)
    result = queries.new_empty((tokens, heads * size))
    attend_split[len(tiles), kv_heads, splits](
        queries.contiguous(),
        *cache,
        positions,
        tiles,
        parts,
        log_sums,
        slots,
        tokens,
        size**-0.5 * 1.4426950408889634,  # log2(e), since exp2 is one instruction
        **_settings(*variant),
    )
    join_splits[(tokens * heads,)](
        parts, log_sums, result, splits, SIZE=size, SPLITS=MAX_SPLITS, num_warps=2
    )
    return result
