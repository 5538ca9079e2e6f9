"""Products with int8 and int4 matrices, which are expanded in registers and never in memory.

The kernel computes `weight @ x.T`. That way round the weights are the operand that tensor cores
take from registers, and the few rows of a decoding pass fill their narrow side.

A matrix is kept as 16-bit words [outputs / 8, steps, 8, words], and a step is one group of inputs.
Word j holds the step's inputs j, j + words, ... from its low bits up: shifting and masking a tile
of words gives a *plane* of consecutive inputs, already where the tensor cores want it. Outputs go
in eights so that torch's int4 kernel can read the same memory.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs
# (Triton reads a kernel's annotations as its own.)

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from emu_gen.model.devices import nvidia_capability, shared_memory, triton_has_tensor_cores


class Tile(NamedTuple):
    """The part of a product that one block computes."""

    rows: int
    outputs: int
    warps: int
    stages: int  # of loads in flight


# What is used unless a race has found better. The first that has enough rows serves.
TILES = (
    Tile(8, 64, 4, 4),
    Tile(16, 64, 4, 4),
    Tile(32, 128, 4, 3),
    Tile(64, 128, 4, 3),
    Tile(128, 128, 8, 3),
)
NARROW_TILES = (Tile(8, 64, 4, 2), Tile(16, 32, 4, 2))  # without tensor cores, wider ones spill
# Triton's pipeline for AMD's cards is made for two stages. Larger tiles spill on a Radeon.
AMD_TILES = (Tile(16, 64, 4, 2), Tile(32, 64, 4, 2), Tile(64, 128, 8, 2))
EXPANDED_WEIGHTS = 2**25  # that `dequantise_then_multiply` holds at a time


class Card(NamedTuple):
    processors: int
    shared_memory: int  # bytes a processor
    is_hopper: bool = False
    has_tensor_cores: bool = True  # that Triton can use
    has_ptx: bool = True


@cache
def card_of(device: torch.device) -> Card:
    capability = nvidia_capability(device)
    return Card(
        torch.cuda.get_device_properties(device).multi_processor_count,
        shared_memory(device),
        is_hopper=capability == (9, 0),
        has_tensor_cores=triton_has_tensor_cores(device),
        has_ptx=capability is not None,
    )


def default_tile(x: Tensor, card: Card) -> Tile:
    tiles: tuple[Tile, ...] = TILES if card.has_ptx else AMD_TILES
    if not card.has_tensor_cores:
        tiles = NARROW_TILES
    if x.dtype == torch.float32:  # which has no exact tensor core
        tiles = tuple(tile for tile in tiles if tile.rows <= 16)
    return next((tile for tile in tiles if tile.rows >= len(x)), tiles[-1])


def steps_a_block(x: Tensor, weight: Tensor, card: Card, tile: Tile) -> int:
    """The split of the inputs whose waves of blocks end soonest."""
    eights, steps, _, words = weight.shape
    stage_bytes = 2 * tile.outputs * words + tile.rows * x.shape[1] // steps * x.element_size()
    fit_registers = 4 if tile.rows <= 16 else 2
    resident = min(max(card.shared_memory // (tile.stages * stage_bytes), 1), fit_registers)
    tiles = triton.cdiv(len(x), tile.rows) * triton.cdiv(8 * eights, tile.outputs)
    return _best_share(steps, tiles, resident * card.processors, tile.rows)


@cache
def _best_share(steps: int, tiles: int, wave: int, rows: int) -> int:
    """`wave` is the number of blocks that the card runs at once."""

    def duration(splits: int) -> float:
        """In steps. A block also fills its pipeline, and writes partial sums to be read again."""
        overhead = 2 + (splits > 1) * rows / 64
        return triton.cdiv(tiles * splits, wave) * (triton.cdiv(steps, splits) + overhead)

    # Many tiles fill the card as they are, and their partial sums would take much memory.
    most = steps // max(4, rows // 16) if tiles < wave else 1
    return triton.cdiv(steps, min(range(1, max(most, 1) + 1), key=duration))


def matmul(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    dtype: torch.dtype,
    card: Card,
    tile: Tile | None = None,
) -> Tensor:
    """x [rows, inputs] -> [rows, outputs], with `weight` and `scale` as `_matmul` describes."""
    eights, steps, _, words = weight.shape
    rows, outputs, step = len(x), 8 * eights, x.shape[1] // steps
    out = x.new_empty((rows, outputs), dtype=dtype)
    if not rows:
        return out
    tile = tile or default_tile(x, card)
    share = steps_a_block(x, weight, card, tile)
    splits = triton.cdiv(steps, share)
    partial = x.new_empty((splits, rows, outputs), dtype=torch.float32) if splits > 1 else out
    _matmul[triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs), splits](
        *(x.contiguous(), weight, scale, partial, rows, outputs, steps, share),
        BITS=16 * words // step,
        STEP=step,
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        JOIN_PLANES=card.is_hopper and tile.rows >= 16 and x.dtype != torch.float32,
        PTX=card.has_ptx,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        _add_splits[(triton.cdiv(out.numel(), 512),)](partial, out, out.numel(), splits, BLOCK=512)
    return out


def dequantise_then_multiply(x: Tensor, weight: Tensor, scale: Tensor, card: Card) -> Tensor:
    """The same product by cuBLAS, in the dtype of `x`. Only many rows repay the extra traffic."""
    eights, steps, _, words = weight.shape
    outputs, inputs = 8 * eights, x.shape[1]
    x, out, step = x.contiguous(), x.new_empty((len(x), outputs)), inputs // steps
    most = min(outputs, max(EXPANDED_WEIGHTS // inputs // 128, 1) * 128)
    expanded = x.new_empty((most, inputs))
    for first in range(0, outputs, most):
        last = min(first + most, outputs)
        _expand[steps, triton.cdiv(last - first, 32)](
            *(weight, scale, expanded, first, last, outputs),
            BITS=16 * words // step,
            STEP=step,
            OUTPUTS=32,
            PTX=card.has_ptx,
        )
        torch.mm(x, expanded[: last - first].T, out=out[:, first:last])
    return out


@triton.constexpr_function
def _assembly(shift, mask, bits):
    mask, bits = mask * 0x10001, bits * 0x10001
    return f"{{ .reg .b32 t; shr.u32 t, $1, {shift}; lop3.b32 $0, t, {mask}, {bits}, 0x6A; }}"


@triton.jit
def _field(
    words,
    shift: tl.constexpr,
    mask: tl.constexpr,
    bits: tl.constexpr,
    dtype: tl.constexpr,
    PTX: tl.constexpr,
):
    """The 16-bit floats whose bits are `((words >> shift) & mask) ^ bits`.

    Converting integers to floats would take an H100 longer than reading them, so they are placed
    in the mantissa of a power of two. Left to itself, the compiler does that one word at a time,
    in four times as many instructions. No mask keeps the sign bits that `>>` brings in.
    """
    if PTX:
        code: tl.constexpr = _assembly(shift, mask, bits)
        fields = tl.inline_asm_elementwise(code, "=r,r", [words], tl.int16, is_pure=True, pack=2)
    else:
        fields = ((words >> shift) & mask) ^ bits
    return fields.to(dtype, bitcast=True)


@triton.jit
def _int4_plane(words, plane: tl.constexpr, dtype: tl.constexpr, PTX: tl.constexpr):
    """Levels from -8 to 7."""
    if dtype == tl.bfloat16:
        levels = _field(words, 4 * plane, 15, 0x4300, dtype, PTX) - (128 + 8)
    else:
        levels = _field(words, 4 * plane, 15, 0x6400, tl.float16, PTX).to(dtype) - (1024 + 8)
    return levels


@triton.jit
def _int8_plane(words, plane: tl.constexpr, dtype: tl.constexpr, PTX: tl.constexpr):
    if dtype == tl.bfloat16:
        # Seven bits fit the mantissa. The sign bit lands in the exponent, and makes 128 into 256.
        low = _field(words, 8 * plane, 0x7F, 0x4300, dtype, PTX)
        levels = low - _field(words, 8 * plane, 0x80, 0x4300, dtype, PTX)
    else:
        levels = _field(words, 8 * plane, 0xFF, 0x6480, tl.float16, PTX).to(dtype) - (1024 + 128)
    return levels


@triton.jit
def _beside(left, right):
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit
def _all_planes(words, BITS: tl.constexpr, dtype: tl.constexpr, PTX: tl.constexpr):
    """[outputs, words] -> [outputs, step]"""
    if BITS == 4:
        left = _beside(_int4_plane(words, 0, dtype, PTX), _int4_plane(words, 1, dtype, PTX))
        right = _beside(_int4_plane(words, 2, dtype, PTX), _int4_plane(words, 3, dtype, PTX))
    else:
        left, right = _int8_plane(words, 0, dtype, PTX), _int8_plane(words, 1, dtype, PTX)
    return _beside(left, right)


@triton.jit
def _words_of(output, step, steps, WORDS: tl.constexpr):
    """[outputs, 1]: where the words of each output begin, in one step."""
    return ((((output // 8).to(tl.int64) * steps + step) * 8 + output % 8) * WORDS)[:, None]


@triton.jit(do_not_specialize=["rows", "steps", "share"])
def _matmul(
    x,  # [rows, steps * STEP]
    weight,  # int16 [outputs / 8, steps, 8, STEP * BITS / 16]
    scale,  # int8: [outputs]. int4: int32 [steps, outputs], a bfloat16 zero above its scale
    out,  # [splits, rows, outputs]
    rows,
    outputs,
    steps,
    share,  # steps a split
    BITS: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    JOIN_PLANES: tl.constexpr,
    PTX: tl.constexpr,
):
    PLANES: tl.constexpr = 16 // BITS
    WORDS: tl.constexpr = STEP // PLANES
    dtype: tl.constexpr = x.dtype.element_ty
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    word = tl.arange(0, WORDS)
    split = tl.program_id(2)
    first = split * share
    is_row, is_output = row < rows, output < outputs

    x += (row[None, :].to(tl.int64) * steps + first) * STEP
    x += tl.arange(0, STEP if JOIN_PLANES else WORDS)[:, None]
    weight += _words_of(output, first, steps, WORDS) + word[None, :]
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    count = tl.minimum(share, steps - first)
    tl.assume(count > 0)  # or ptxas waits for each of Hopper's asynchronous products in turn
    for step in range(count):
        words = tl.load(weight, is_output[:, None], 0)
        if BITS == 4:
            pairs = tl.load(scale + (first + step) * outputs + output, is_output, 0)[:, None]
            size = (pairs << 16).to(tl.float32, bitcast=True).to(dtype)
            zero = (pairs & -65536).to(tl.float32, bitcast=True).to(dtype)
        # Hopper's products run while the next weights are expanded, but Triton waits for all but
        # the last one of a loop's body. On other cards, joining the planes costs shuffles.
        for part in tl.static_range(1 if JOIN_PLANES else PLANES):
            if JOIN_PLANES:
                values = _all_planes(words, BITS, dtype, PTX)
            elif BITS == 4:
                values = _int4_plane(words, part, dtype, PTX)
            else:
                values = _int8_plane(words, part, dtype, PTX)
            if BITS == 4:
                values = tl.fma(values, size, zero)
            inputs = tl.load(x + part * WORDS, is_row[None, :], 0.0)
            total = tl.dot(values, inputs, total, input_precision="ieee")
        x += STEP
        weight += 8 * WORDS
    if BITS == 8:
        total *= tl.load(scale + output, is_output, 0.0).to(tl.float32)[:, None]
    out += (split * rows + row[None, :]).to(tl.int64) * outputs + output[:, None]
    tl.store(out, total.to(out.dtype.element_ty), is_output[:, None] & is_row[None, :])


@triton.jit(do_not_specialize=["splits"])
def _add_splits(partial, out, size, splits, BLOCK: tl.constexpr):
    """In a fixed order: atomic additions would round differently from run to run."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, splits, 8):
        for offset in tl.static_range(8):  # unrolled, so that the loads overlap
            split = first + offset
            end = tl.where(split < splits, size, 0)
            total += tl.load(partial + split * size + index, index < end, 0.0)
    tl.store(out + index, total.to(out.dtype.element_ty), index < size)


@triton.jit(do_not_specialize=["first", "last"])
def _expand(
    weight,  # as for `_matmul`, and so is the scale
    scale,
    out,  # [last - first, steps * STEP]
    first,  # of the outputs to expand
    last,
    outputs,
    BITS: tl.constexpr,
    STEP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PTX: tl.constexpr,
):
    PLANES: tl.constexpr = 16 // BITS
    WORDS: tl.constexpr = STEP // PLANES
    dtype: tl.constexpr = out.dtype.element_ty
    step, steps = tl.program_id(0), tl.num_programs(0)
    row, word = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, WORDS)
    output = first + row
    is_output = output < last
    words = tl.load(weight + _words_of(output, step, steps, WORDS) + word, is_output[:, None], 0)
    if BITS == 4:
        pairs = tl.load(scale + step * outputs + output, is_output, 0)[:, None]
        size = (pairs << 16).to(tl.float32, bitcast=True)
        zero = (pairs & -65536).to(tl.float32, bitcast=True)
    else:
        size = tl.load(scale + output, is_output, 0.0).to(tl.float32)[:, None]
    out += (row[:, None] * steps + step) * STEP + word
    for plane in tl.static_range(PLANES):
        if BITS == 4:
            values = _int4_plane(words, plane, dtype, PTX).to(tl.float32) * size + zero
        else:
            values = _int8_plane(words, plane, dtype, PTX).to(tl.float32) * size
        tl.store(out + plane * WORDS, values.to(dtype), is_output[:, None])
