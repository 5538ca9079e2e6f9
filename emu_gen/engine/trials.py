"""The comparisons of each fast path with the plain one.

A false refusal makes every pass many times slower, and a false pass spoils every picture. So both
paths are given the very same inputs for one short step, where rounding has no depth to build up in,
and the inputs are chosen so that a fault changes some row by far more than rounding can.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from emu_gen.engine import sampling
from emu_gen.engine.forward import NO_TILE, Forward
from emu_gen.engine.graphs import Graphs
from emu_gen.engine.packing import integers
from emu_gen.engine.work import Feed
from emu_gen.model import attention
from emu_gen.model.attention import Span
from emu_gen.model.cache import LayerCache
from emu_gen.model.devices import CPU
from emu_gen.model.placement import Placement
from emu_gen.model.transformer import EAGER, Attend, Layer, LayerFunctions

SLOTS = 1024  # of the cache. They give each of the kernel's 16 splits a block of its own


class Tolerance(NamedTuple):
    """Relative errors. A fault in the arithmetic shows in most rows, and one in an index ruins a
    few. Rounding stays small in most rows, but an outlier can take it further in one."""

    median_row: float
    worst_row: float


class Comparison(NamedTuple):
    subject: str
    errors: Tensor  # [rows]
    tolerance: Tolerance


_EXACT = Tolerance(1e-4, 1e-3)
_ONE_ROUNDING = Tolerance(0.01, 0.01)  # to bfloat16


def judge(comparisons: Sequence[Comparison]) -> tuple[bool, str]:
    """Whether all are within their tolerances, and the first that is not. NaN is within none."""
    largest = 0.0
    for subject, errors, tolerance in comparisons:
        found = float(errors.median()), float(errors.max())
        for row, error, limit in zip(("median", "worst"), found, tolerance, strict=True):
            if not error <= limit:
                cause = f"the {row} row of {subject} differs from the plain path by {error:.1e}"
                return False, f"{cause}, and may by {limit:g}"
        largest = max(largest, *found)
    return True, f"differs from the plain path by {largest:.1e}"


def compare(subject: str, fast: Tensor, plain: Tensor, tolerance: Tolerance) -> Comparison:
    """A row is a vector along the last dimension."""
    fast, plain = fast.float(), plain.float()
    errors = (fast - plain).norm(dim=-1) / plain.norm(dim=-1).clamp_min(1e-20)
    return Comparison(subject, errors.flatten(), tolerance)


def _noise(*shape: int, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _fill(cache: LayerCache, value: float) -> None:
    """Hides what was written before. An int8 cache takes the value through its scales."""
    for part in cache:
        if part is not None:
            part[:, :SLOTS] = value if part.is_floating_point() else 1


def _compare_caches(
    fast: LayerCache, plain: LayerCache, slots: Tensor | slice, tolerance: Tolerance
) -> list[Comparison]:
    def read(cache: LayerCache, part: int) -> Tensor:
        stored, scales = cache[part], cache[2 + part]
        assert stored is not None
        return stored[:, slots] if scales is None else stored[:, slots] * scales[:, slots, None]

    return [
        compare(f"the cached {name}", read(fast, part), read(plain, part), tolerance)
        for part, name in enumerate(("keys", "values"))
    ]


def _copy(cache: LayerCache, slots: Tensor | slice) -> LayerCache:
    return LayerCache._make(None if part is None else part[:, slots].clone() for part in cache)


# Attention only reads the cache, so these sequences may share slots.
_SPANS = (
    Span(0, 1, 1, 999),  # a serial pass, whose context is many blocks
    Span(1, 18, 70, 250),  # a window that fills a tile, and crosses the edge of a block
    Span(19, 3, 500, 0),  # the start of a prompt, where one key more or less changes everything
    Span(22, 9, 7, 125, 134),  # a diagonal across the edge of a block
    Span(31, 3, 600, 0, 3),  # one with no prefix, as the vertical layers see it
    Span(34, 18, 40, 180, by_position=1),  # a wavefront that fills a tile
    Span(52, 2, 300, 200),  # its scores are made too large for a bare `exp`
)


def attention_kernel(forward: Forward) -> list[Comparison]:
    """With one split, whose loop runs over the whole context; with a few; and with the most."""
    config, queries = forward.model.config, _attention_inputs(forward)
    tiles = [*attention.cut_into_tiles(_SPANS, config.heads // config.kv_heads), NO_TILE]
    table = integers([number for tile in tiles for number in tile]).view(len(tiles), -1)
    table, kernel = table.to(forward.placement.device), forward.kernel_attention
    # The kernel chooses its splits by the number of multiprocessors that it is told of.
    one, few, most = (
        kernel(table, 1),
        kernel(table, 2 * len(tiles) * config.kv_heads),
        kernel(table[:1], 1024),
    )
    return [
        _attend(forward, "attention in one split", one, queries, _SPANS),
        _attend(forward, "attention in a few splits", few, queries, _SPANS),
        _attend(forward, "attention in many splits", most, queries[:1], _SPANS[:1]),
    ]


def cpu_attention(forward: Forward) -> list[Comparison]:
    queries = _attention_inputs(forward)
    return [_attend(forward, "attention", forward.span_attention(_SPANS), queries, _SPANS)]


def _attention_inputs(forward: Forward) -> Tensor:
    """Fills the first layer's cache, and returns the queries [tokens, heads, head_size]."""
    config, placement, cache = forward.model.config, forward.placement, forward.cache.layers[0]
    slots = torch.arange(_SPANS[0].start, _SPANS[0].start + _SPANS[0].length)
    shape = 2, len(slots), config.kv_heads
    # Of unequal sizes, so that in int8 no token's scale can stand in for another's.
    cached = _noise(*shape, config.head_size, seed=0) * (_noise(*shape, 1, seed=1) / 4).exp()
    _fill(cache, torch.nan)  # which is what a slot outside the sequences may hold
    cache.write(slots.to(placement.device), *cached.to(placement.device, placement.dtype))
    # Out of order, but for the wavefront's first token, which every row sees as it sees a prompt.
    forward.cache.positions[:SLOTS] = 37 * (torch.arange(SLOTS) - _SPANS[-2].start) % SLOTS
    queries = _noise(sum(span.rows for span in _SPANS), config.heads, config.head_size, seed=2)
    queries[_SPANS[-1].row :] *= 40
    return queries.to(placement.device, placement.dtype)


def _attend(
    forward: Forward, subject: str, fast: Attend, queries: Tensor, spans: Sequence[Span]
) -> Comparison:
    """Each head is a row of its own, so that the others cannot dilute its error."""
    cache, positions = forward.cache.layers[0], forward.cache.positions
    results = fast(queries, cache), attention.attend(spans, positions, queries, cache)
    found, expected = (result.reshape(queries.shape) for result in results)
    is_exact = queries.dtype == torch.float32
    return compare(subject, found, expected, _EXACT if is_exact else Tolerance(0.015, 0.05))


def _layer_tolerance(placement: Placement) -> Tolerance:
    """Fused code keeps more bits between operations, so its values round to other levels."""
    half = placement.dtype != torch.float32
    rounds_to_int8 = placement.quantize is not None and placement.kind == CPU
    if placement.quantize == "fp8" or (half and rounds_to_int8):
        return Tolerance(0.1, 0.5)
    if half or placement.quantize or placement.kv_cache:
        return Tolerance(0.04, 0.3)
    return _EXACT


def _feed(forward: Forward, length: int, start: int, cached: int = 0) -> Feed:
    """No two feeds of a trial have the same tokens or positions."""
    config, slots = forward.model.config, range(start + cached, start + cached + length)
    tokens = [config.first_code + 37 * slot % config.codebook_size for slot in slots]
    return Feed(tokens, start, cached, [7 * slot % config.max_positions for slot in slots])


@contextmanager
def _first_layers(forward: Forward) -> Iterator[None]:
    """One function serves every layer, and two layers show that it reads each one's weights."""
    model = forward.model
    layers, vertical = model.layers, model.vertical
    model.layers, model.vertical = layers[:2], None
    try:
        yield
    finally:
        model.layers, model.vertical = layers, vertical


def layer(forward: Forward) -> list[Comparison]:
    """Runs real passes, in which the plain code repeats each half of a layer from its inputs."""
    fast, tolerance = forward.layer_functions(), _layer_tolerance(forward.placement)
    found: list[Comparison] = []

    def note(name: str, results: Any, expected: Any, residual: Tolerance) -> Any:
        found.append(compare("the residual stream", results[0], expected[0], residual))
        found.append(compare(name, results[1], expected[1], tolerance))
        return results

    def before(layer: Layer, *arguments: Any) -> Any:
        *inputs, slots, partners, cache = arguments
        _fill(cache, 100.0)
        plain_cache = _copy(cache, slice(SLOTS))
        expected = EAGER.before(layer, *inputs, slots, partners, plain_cache)
        results = fast.before(layer, *arguments)
        for where in (slots, slice(SLOTS)):  # the second shows a write to any other slot
            found.extend(_compare_caches(cache, plain_cache, where, tolerance))
        # No product comes before this sum, and a trained layer's update can be small beside it.
        return note("the queries", results, expected, min(tolerance, _ONE_ROUNDING))

    def after(layer: Layer, *inputs: Tensor) -> Any:
        expected = EAGER.after(layer, *inputs)
        return note("the feed-forward output", fast.after(layer, *inputs), expected, tolerance)

    # The compiler tunes for the first size that it sees, so that one is a usual window's.
    with _first_layers(forward):
        for first, second in ((32, 29), (1, 1)):
            paired = range(2, second)  # which leaves rows of both feeds without a partner
            feeds = _feed(forward, first, 1)._replace(paired=paired), _feed(forward, second, 200)
            forward(feeds, LayerFunctions(before, after))
    return found


def graphs(forward: Forward, graphs: Graphs) -> list[Comparison]:
    """Switches `graphs` on. A replay runs the same kernels, so it should not differ at any depth.

    All passes have one shape and need no padding. The second goes on from the first one's cache.
    """
    passes = [
        (_feed(forward, 1, 1)._replace(paired=[0]), _feed(forward, 3, 200)),
        (_feed(forward, 3, 1, cached=1)._replace(paired=[2]), _feed(forward, 1, 200, cached=3)),
    ]
    slots = integers([*range(1, 5), *range(200, 204)]).to(forward.placement.device)

    def run() -> tuple[Tensor, list[LayerCache]]:
        for cache in forward.cache.layers:
            _fill(cache, torch.nan)
        forward.cache.positions[:SLOTS] = -torch.arange(SLOTS)  # which would hide every other token
        hidden = torch.cat([forward(feeds).clone() for feeds in passes])
        return hidden, [_copy(cache, slots) for cache in forward.cache.layers]

    expected, plain_caches = run()
    forward.graphs = graphs
    with graphs.capturing_at_once():
        forward([_feed(forward, 2, 400), _feed(forward, 2, 600)])
    hidden, caches = run()
    tolerance = _EXACT if forward.placement.dtype == torch.float32 else Tolerance(0.03, 0.1)
    found = [compare("the hidden states", hidden, expected, tolerance)]
    for both in zip(caches, plain_caches, strict=True):
        found += _compare_caches(*both, slice(None), tolerance)
    return found


def _scores(forward: Forward, width: int) -> Tensor:
    """[6, width]: a view of wider rows, as the head gives, with the cases that sampling meets."""
    wider = _noise(6, width + 3, seed=0)
    wider[:, width:] = 1e6
    scores = wider[:, :width]
    scores[1, :: sampling.BLOCK] = 50
    scores[2, sampling.BLOCK - 1 :: sampling.BLOCK] = scores[2, -1] = 50
    scores[3] -= 100
    scores[4, 5:] = -torch.inf
    scores[5, width // 2] = torch.nan
    return wider.to(forward.placement.device)[:, :width]


def compare_scores(subject: str, fast: Tensor, plain: Tensor) -> Comparison:
    """Each score is a row of its own. Overflows count as one value, as they do in sampling."""
    fast, plain = (one.nan_to_num(1e9, 1e9, -1e9) for one in (fast, plain))
    return Comparison(subject, ((fast - plain).abs() / (1 + plain.abs())).flatten(), _EXACT)


def compare_ids(fast: Tensor, plain: Tensor) -> Comparison:
    return Comparison("the sampled ids", (fast != plain).float().flatten(), _EXACT)


def top_k(forward: Forward, fast: sampling.TopK) -> list[Comparison]:
    width, found = forward.model.config.codebook_size, []
    scores = _scores(forward, width)
    for k in (1, width // 25 + 1):
        (kept, ids), expected = fast(scores, k), scores.topk(k).values
        for some in (kept, scores.gather(1, ids)):
            found.append(compare_scores("top-k", some.sort(descending=True).values, expected))
    return found


def noise(forward: Forward, fast: sampling.BestOfBlocks) -> list[Comparison]:
    """Compares the winner of every block, since one that is dropped seldom holds the row's."""
    scores = _scores(forward, forward.model.config.codebook_size + 5)  # the last block is short
    keys = [sampling.noise_key(0, position) for position in range(2 * len(scores))]
    column = integers(keys).to(scores.device)[::2]  # as in the table of a pass
    inputs = scores, column, _noise(len(scores), seed=1).to(scores.device), 0.7
    (best, ids), (plain_best, plain_ids) = fast(*inputs), sampling.best_of_blocks(*inputs)
    return [
        compare_scores("the noisy scores", best, plain_best),
        compare_ids(ids, plain_ids),
    ]
