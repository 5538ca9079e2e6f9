"""Each fast path is compared with the plain one before it is used, and is turned off if it differs.

The checks write to the start of the cache, so they run before any job does.
"""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from emu_gen.engine.forward import Forward
from emu_gen.engine.graphs import Graphs
from emu_gen.engine.packing import integers
from emu_gen.engine.work import Feed
from emu_gen.model import attention
from emu_gen.model.attention import Span
from emu_gen.model.compiled import CompiledLayer
from emu_gen.model.cpu.processor import has_fused_kernels
from emu_gen.model.placement import Placement
from vq_decoder.compiling import first_line, use_disk_cache
from vq_decoder.trial import Verdict

log = logging.getLogger("emu_gen")

KERNEL, COMPILED, GRAPHS = "attention kernel", "compiled layer", "CUDA graphs"
CPU_KERNELS = "CPU kernels"
CHECK_SLOTS = 400


def wanted(placement: Placement) -> list[str]:
    names = [KERNEL] * placement.kind.triton + [GRAPHS] * placement.kind.graphs
    names += [COMPILED] * placement.compile
    return names + [CPU_KERNELS] * has_fused_kernels(placement)


def switch_on(forward: Forward, names: Collection[str]) -> list[Verdict]:
    if not names:
        return []
    if KERNEL in names or COMPILED in names:
        use_disk_cache()  # Triton's own cache follows it
    forward.reserve(CHECK_SLOTS)
    exact = forward.placement.dtype == torch.float32
    rounds = forward.placement.quantize or forward.placement.kv_cache
    trials: list[tuple[str, Callable[[Forward], float], float]] = [
        (KERNEL, _try_kernel, 1e-4 if exact else 0.03),
        # Fused code keeps more bits, which moves some 8-bit activations to the next level.
        (CPU_KERNELS, _try_cpu_kernels, 0.15),
        (COMPILED, _try_compiled, 0.15 if rounds else 1e-4 if exact else 0.05),
        (GRAPHS, _try_graphs, 1e-4 if exact else 0.01),
    ]
    return [_attempt(forward, *trial) for trial in trials if trial[0] in names]


def _attempt(
    forward: Forward, name: str, trial: Callable[[Forward], float], limit: float
) -> Verdict:
    before = forward.kernel, forward.cpu_kernels, forward.compiled, forward.graphs
    try:
        error = trial(forward)
        check = Verdict(name, error <= limit, f"differs from the plain path by {error:.1e}")
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # a missing compiler, Triton or driver feature: many classes
        check = Verdict(name, False, first_line(failure))
    if forward.compiled is not None and forward.compiled.failure:
        check = Verdict(name, False, forward.compiled.failure)  # it has logged the cause
    elif not check.passed:
        log.warning("Not using the %s (%s). Passes will be slower.", name, check.detail)
    if not check.passed:
        forward.kernel, forward.cpu_kernels, forward.compiled, forward.graphs = before
    return check


def _difference(fast: Tensor, plain: Tensor) -> float:
    """The largest relative difference of any row. NaN fails every limit."""
    fast, plain = fast.float(), plain.float()
    return float(((fast - plain).norm(dim=-1) / plain.norm(dim=-1).clamp_min(1e-20)).max())


def _try_kernel(forward: Forward) -> float:
    config, placement, cache = forward.model.config, forward.placement, forward.cache.layers[0]
    generator = torch.Generator().manual_seed(0)

    def noise(rows: int, heads: int) -> Tensor:
        values = torch.randn(rows, heads, config.head_size, generator=generator)
        return values.to(placement.device, placement.dtype)

    slots = torch.arange(CHECK_SLOTS, device=placement.device)
    cache.write(slots, noise(CHECK_SLOTS, config.kv_heads), noise(CHECK_SLOTS, config.kv_heads))
    spans = [Span(0, 1, 1, 200), Span(1, 11, 210, 150), Span(12, 9, 380, 0, 9)]
    tiles = attention.cut_into_tiles(spans, config.heads // config.kv_heads)
    table = integers([number for tile in tiles for number in tile]).view(len(tiles), -1)
    queries = noise(21, config.heads)
    fast = forward.kernel_attention(table.to(placement.device))(queries, cache)
    forward.kernel = True
    return _difference(fast, attention.attend(spans, queries, cache))


def _probe(forward: Forward, lengths: tuple[int, int]) -> Tensor:
    config = forward.model.config
    tokens = [config.first_code + 37 * n % config.codebook_size for n in range(sum(lengths))]
    feeds = [Feed(tokens[: lengths[0]], 1, 0), Feed(tokens[lengths[0] :], 200, 0)]
    return forward(feeds)[: len(tokens)].clone()


@contextmanager
def _first_layers(forward: Forward) -> Iterator[None]:
    """Rounding builds up over 64 layers, and would hide a small fault or pass for one."""
    model = forward.model
    layers, vertical = model.layers, model.vertical
    model.layers, model.vertical = layers[:2], None
    try:
        yield
    finally:
        model.layers, model.vertical = layers, vertical


def _try_cpu_kernels(forward: Forward) -> float:
    config = forward.model.config
    if config.head_size < 16 or config.head_size.bit_count() > 1:
        raise RuntimeError("they need a head size that is a power of two, and at least 16")
    with _first_layers(forward):
        plain = _probe(forward, (70, 3))
        forward.cpu_kernels = True
        return _difference(_probe(forward, (70, 3)), plain)


def _try_compiled(forward: Forward) -> float:
    # The compiler tunes for the first size that it sees, so this is a usual window's.
    with _first_layers(forward):
        plain = _probe(forward, (32, 29))
        forward.compiled = CompiledLayer(forward.placement.max_autotune)
        return _difference(_probe(forward, (32, 29)), plain)


def _try_graphs(forward: Forward) -> float:
    if not forward.kernel:
        raise RuntimeError("they need the attention kernel")
    plain = _probe(forward, (1, 3))
    forward.graphs = Graphs()
    with forward.graphs.capturing_at_once():
        _probe(forward, (2, 2))  # with other lengths than it is replayed with
    return _difference(_probe(forward, (1, 3)), plain)
