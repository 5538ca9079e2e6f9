"""Attention over a float32 or an int8 cache, with a running softmax.

A bundle is four query heads of one token that share a key/value head. It meets the keys in blocks
that start at the sequence's first slot, so its bits do not depend on what else is in the pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from emu_gen.model.attention import Span, cut_into_tiles
from emu_gen.model.cache import LayerCache
from emu_gen.model.cpu.jit import Kernel
from emu_gen.model.cpu.language import F32, I32, Builder, Pointer, Value, Variable

_BUNDLE = 4  # query heads
_TILE_TOKENS = 8  # their bundles use a block of keys while it is in the processor's cache
_BLOCK = 64  # slots


def tile_table(spans: Sequence[Span], slots: int) -> Tensor:
    """[tiles, 6] for `attend`. `slots` is the size of the cache."""
    if any(span.start + span.length > slots for span in spans):
        raise IndexError("A sequence runs past the end of the cache.")
    return torch.from_numpy(np.array(cut_into_tiles(spans, 1, _TILE_TOKENS), np.int64))


def attend(tiles: Tensor, positions: Tensor, queries: Tensor, cache: LayerCache) -> Tensor:
    """queries [tokens, heads, head_size] -> [tokens, heads * head_size]. Padding rows get zeros."""
    (tokens, heads, size), (kv_heads, slots, _) = queries.shape, cache.keys.shape
    result = queries.new_zeros((tokens, heads * size))
    _attend(
        *(tiles, len(tiles), positions, queries.contiguous(), result, kv_heads, slots),
        *(part for part in cache if part is not None),
        group=heads // kv_heads,
        size=size,
    )
    return result


@Kernel
def _attend(code: Builder, *arguments: Any, group: int, size: int) -> None:
    _Attention(group, size, code, *arguments).emit()


@dataclass
class _Attention:
    group: int  # query heads for each key/value head
    size: int
    code: Builder
    tiles: Pointer
    count: Value  # of tiles
    positions: Pointer
    queries: Pointer
    result: Pointer
    kv_heads: Value
    slots: Value
    keys: Pointer
    values: Pointer
    key_scales: Pointer | None = None
    value_scales: Pointer | None = None

    def __post_init__(self) -> None:
        code = self.code
        # A vector of scores holds so many keys, each with the four heads of a bundle.
        self.step = code.lanes // _BUNDLE
        self.bundles = -(-self.group // _BUNDLE)  # a token
        self.scores = code.stack(F32, _BLOCK * _BUNDLE)
        # For each bundle of a tile: the peak scores, the sums of weights, and the weighted values.
        self.state_size = 2 * code.lanes + _BUNDLE * self.size
        self.states = code.stack(F32, _TILE_TOKENS * self.bundles * self.state_size)

    def emit(self) -> None:
        code = self.code
        for task in code.loop(code.thread(), self.count * self.kv_heads, code.threads()):
            tile, head = self.tiles + task // self.kv_heads * 6, task % self.kv_heads
            row, rows, start, cached, visible, by_position = ((tile + n).load() for n in range(6))
            bundles = rows * self.bundles
            for bundle in code.loop(0, bundles):
                self.clear(bundle)
            for first in code.loop(0, (cached + rows).max(visible), _BLOCK):
                # In a causal span, the first tokens may end before this block.
                blind = (first < visible).where(code.constant(0), (first - cached).max(0))
                for bundle in code.loop(blind * self.bundles, bundles):
                    own = cached + bundle // self.bundles
                    seen = (own + 1).max(visible)
                    place, length = head * self.slots + start + first, (seen - first).min(_BLOCK)
                    state = self.states + bundle * self.state_size
                    self.score(self.heads_of(row, head, bundle), place, length)
                    for _ in code.loop(0, by_position):
                        self.hide_later(start + first, length, start + own)
                    self.add_values(state, self.weigh(state, place, length), place, length)
            for bundle in code.loop(0, bundles):
                self.finish(bundle, self.heads_of(row, head, bundle))

    def heads_of(self, row: Value, head: Value, bundle: Value) -> list[Value]:
        """Their offsets in the queries and the result. A short bundle repeats its last head."""
        first = ((row + bundle // self.bundles) * self.kv_heads + head) * self.group
        within = ((bundle % self.bundles * _BUNDLE + n).min(self.group - 1) for n in range(_BUNDLE))
        return [(first + one) * self.size for one in within]

    def clear(self, bundle: Value) -> None:
        code, state = self.code, self.states + bundle * self.state_size
        state.store(code.constant(-3e38, F32, code.lanes))
        for at in code.loop(code.lanes, self.state_size, code.lanes):
            (state + at).store(code.constant(0, F32, code.lanes))

    def places(self, place: Value, key: Value, length: Value) -> list[Value]:
        """Those of one vector of scores. Past the end, the last key is read again."""
        return [place + (key + n).min(length - 1) for n in range(self.step)]

    def by_key(self, numbers: Pointer, places: list[Value]) -> Value:
        """Each key's number, in the lanes of its scores."""
        joined = self.code.join([(numbers + place).load() for place in places])
        return joined.shuffle([lane // _BUNDLE for lane in range(self.code.lanes)])

    def scaled(self, scores: Value, scales: Pointer | None, places: list[Value]) -> Value:
        return scores if scales is None else scores * self.by_key(scales, places)

    def score(self, heads: list[Value], place: Value, length: Value) -> None:
        """Fills `scores` [keys, 4] for one block."""
        code, lanes = self.code, self.code.lanes
        for key in code.loop(0, length, self.step):
            places = self.places(place, key, length)
            dots = [Variable(code.constant(0, F32, lanes)) for _ in range(lanes)]
            for at in code.loop(0, self.size, lanes):
                queries = [(self.queries + head + at).load(lanes) for head in heads]
                for n, one in enumerate(places):
                    (self.values + one * self.size + at).prefetch()
                    stored = (self.keys + one * self.size + at).load(lanes).real()
                    for query, dot in zip(queries, dots[n * _BUNDLE :], strict=False):
                        dot.value = query.fma(stored, dot.value)
            scores = _sum_each([dot.value for dot in dots]) * self.size**-0.5
            (self.scores + key * _BUNDLE).store(self.scaled(scores, self.key_scales, places))

    def hide_later(self, first: Value, length: Value, own: Value) -> None:
        """Of the block from slot `first`, hides the keys with a later position than slot `own`."""
        code, position = self.code, (self.positions + own).load()
        for key in code.loop(0, length, self.step):
            theirs = self.by_key(self.positions, self.places(first, key, length))
            hidden, scores = code.constant(-3e38, F32), self.scores + key * _BUNDLE
            scores.store((position < theirs).where(hidden, scores.load(code.lanes)))

    def weigh(self, state: Pointer, place: Value, length: Value) -> Value:
        """Turns `scores` into the values' weights. Returns the factor for the earlier blocks."""
        code, lanes = self.code, self.code.lanes
        old = state.load(lanes)
        peak = Variable(old)
        for key in code.loop(0, length, self.step):
            peak.value = peak.value.max((self.scores + key * _BUNDLE).load(lanes))
        new = peak.value.fold(Value.max, _BUNDLE).shuffle([n % _BUNDLE for n in range(lanes)])
        decay = (old - new).exp()
        total = Variable((state + lanes).load(lanes) * decay)
        key_of_lane = code.join([code.constant(lane // _BUNDLE, I32) for lane in range(lanes)])
        for key in code.loop(0, length, self.step):
            weights = ((self.scores + key * _BUNDLE).load(lanes) - new).exp()
            total.value += (key_of_lane < (length - key).to(I32)).where(weights, 0)
            weights = self.scaled(weights, self.value_scales, self.places(place, key, length))
            (self.scores + key * _BUNDLE).store(weights)
        state.store(new)
        (state + lanes).store(total.value)
        return decay

    def add_values(self, state: Pointer, decay: Value, place: Value, length: Value) -> None:
        code, lanes = self.code, self.code.lanes
        width = min(self.size, self.step * lanes)  # of the values that the registers can sum
        for first in code.loop(0, self.size, width):
            stored = [state + (first + (2 * lanes + n * self.size)) for n in range(_BUNDLE)]
            sums = [Variable(one.load(width) * decay.lane(n)) for n, one in enumerate(stored)]
            for key in code.loop(0, length):
                at = (place + key) * self.size + first
                for line in range(0, width, 16):
                    (self.keys + (at + (_BLOCK * self.size + line))).prefetch()
                value = (self.values + at).load(width).real()
                for n, total in enumerate(sums):
                    total.value = value.fma((self.scores + (key * _BUNDLE + n)).load(), total.value)
            for one, total in zip(stored, sums, strict=True):
                one.store(total.value)

    def finish(self, bundle: Value, heads: list[Value]) -> None:
        lanes, state = self.code.lanes, self.states + bundle * self.state_size
        totals = (state + lanes).load(lanes).fold(Value.__add__, _BUNDLE)
        for at in self.code.loop(0, self.size, lanes):
            for n, head in enumerate(heads):
                weighted = (state + (at + (2 * lanes + n * self.size))).load(lanes)
                (self.result + head + at).store(weighted / totals.lane(n))


def _sum_each(vectors: list[Value]) -> Value:
    """n vectors of n lanes -> a vector of their n sums."""
    lanes = len(vectors)
    while (half := len(vectors) // 2) > 0:
        # Each run of 2 * half lanes gets the folded run of one vector, and then that of the other.
        low = [n if n & half == 0 else lanes + n - half for n in range(lanes)]
        high = [n + half for n in low]
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [one.shuffle(low, other) + one.shuffle(high, other) for one, other in pairs]
    return vectors[0]
