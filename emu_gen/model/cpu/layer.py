"""A layer's small operations, fused into three kernels. Activations are float32.

Each kernel works on one row at a time, in a fixed order, so no row's bits depend on the others.
"""

import torch
from torch import Tensor

from emu_gen.model.cache import LayerCache
from emu_gen.model.cpu.jit import Kernel
from emu_gen.model.cpu.language import F32, I8, Builder, Pointer, Value, Variable
from emu_gen.model.transformer import Layer, LayerFunctions, RMSNorm

_CHUNK = 32  # floats at a time. The inputs of a quantised matrix are a multiple of this


def before_attention(
    layer: Layer,
    x: Tensor,
    update: Tensor,
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
    partners: Tensor,
    cache: LayerCache,
) -> tuple[Tensor, Tensor]:
    x, normed = _add_and_norm(x, update, layer.attention_norm)
    heads, kv_heads, _ = layer.heads
    queries = x.new_empty((len(x), heads, layer.head_size))
    qkv = layer.qkv(normed, partners).contiguous()
    _split_heads(
        *(qkv, layer.q_norm.weight, layer.k_norm.weight, cos, sin),
        *(slots, queries, len(x), cache.keys.shape[1]),
        *(part for part in cache if part is not None),
        heads=heads,
        kv_heads=kv_heads,
        size=layer.head_size,
        eps=layer.q_norm.eps,
    )
    return x, queries


def after_attention(
    layer: Layer, x: Tensor, attended: Tensor, partners: Tensor
) -> tuple[Tensor, Tensor]:
    update = layer.out(attended, partners).contiguous()
    x, normed = _add_and_norm(x, update, layer.feed_forward_norm)
    gate_up = layer.gate_up(normed, partners).contiguous()
    rows, width = len(x), gate_up.shape[1] // 2
    activated = x.new_empty((rows, width))
    _swiglu(gate_up, activated, rows, width)
    return x, layer.down(activated, partners).contiguous()


FUSED = LayerFunctions(before_attention, after_attention)


def _add_and_norm(x: Tensor, update: Tensor, norm: RMSNorm) -> tuple[Tensor, Tensor]:
    total, normed = torch.empty_like(x), torch.empty_like(x)
    _add_norm(x, update, norm.weight, total, normed, *x.shape, eps=norm.eps)
    return total, normed


def _inverse_rms(squares: Value, count: Value, eps: float) -> Value:
    return squares.code.constant(1, F32) / (squares.sum() / count.to(F32) + eps).sqrt()


@Kernel
def _add_norm(
    code: Builder,
    x: Pointer,
    update: Pointer,
    weight: Pointer,
    total: Pointer,
    normed: Pointer,
    rows: Value,
    width: Value,
    *,
    eps: float,
) -> None:
    for row in code.share(rows):
        first, squares = row * width, Variable(code.constant(0, F32, _CHUNK))
        for at in code.loop(first, first + width, _CHUNK):
            added = (x + at).load(_CHUNK) + (update + at).load(_CHUNK)
            (total + at).store(added)
            squares.value = added.fma(added, squares.value)
        factor = _inverse_rms(squares.value, width, eps)
        for at in code.loop(0, width, _CHUNK):
            scaled = (total + (first + at)).load(_CHUNK) * factor
            (normed + (first + at)).store(scaled * (weight + at).load(_CHUNK))


@Kernel
def _swiglu(code: Builder, gate_up: Pointer, result: Pointer, rows: Value, width: Value) -> None:
    for row in code.share(rows):
        gates = gate_up + row * width * 2
        for at in code.loop(0, width, _CHUNK):
            gate, up = (gates + at).load(_CHUNK), (gates + (width + at)).load(_CHUNK)
            (result + (row * width + at)).store(gate / ((gate * -1).exp() + 1) * up)


@Kernel
def _split_heads(
    code: Builder,
    qkv: Pointer,
    q_weight: Pointer,
    k_weight: Pointer,
    cos: Pointer,
    sin: Pointer,
    slots: Pointer,
    queries: Pointer,
    rows: Value,
    all_slots: Value,
    *cache: Pointer,
    heads: int,
    kv_heads: int,
    size: int,
    eps: float,
) -> None:
    """Norms and rotates the queries and keys, and writes the keys and values to the cache."""

    def read(row: Value, head: Value) -> Value:
        return (qkv + (row * (heads + 2 * kv_heads) + head) * size).load(size)

    def rotated(row: Value, head: Value, weight: Pointer) -> Value:
        x = read(row, head)
        x = x * _inverse_rms(x * x, code.constant(size), eps) * weight.load(size)
        swapped = x.shuffle([*range(size // 2, size), *range(size // 2)])
        return x * (cos + row * size).load(size) + swapped * (sin + row * size).load(size)

    for row in code.share(rows):
        for head in code.loop(0, heads):
            (queries + (row * heads + head) * size).store(rotated(row, head, q_weight))
        for head in code.loop(0, kv_heads):
            place = head * all_slots + (slots + row).load()
            key, value = rotated(row, head + heads, k_weight), read(row, head + heads + kv_heads)
            for part, new in enumerate((key, value)):
                if cache[part].element == I8:
                    scale = new.largest_size().max(1e-12) / 127
                    (cache[2 + part] + place).store(scale)
                    new = new.round_to_int8(scale)
                (cache[part] + place * size).store(new)
