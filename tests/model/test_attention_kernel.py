from dataclasses import replace

import pytest
import torch

from emu_gen.model import attention
from emu_gen.model.attention import Span, cut_into_tiles
from emu_gen.model.cache import Cache
from emu_gen.model.config import EMU35
from emu_gen.model.placement import Placement
from tests.kernels import ARCHITECTURES, compiled_for, interpreted

kernel = pytest.importorskip("emu_gen.model.kernels.attention")

# Serial, a window longer than a tile, a prompt with nothing cached, and a wavefront.
SPANS = [Span(0, 1, 1, 150), Span(1, 11, 160, 70), Span(12, 5, 250, 0), Span(17, 9, 260, 60, 0, 1)]


def filled(device, dtype, kv_cache, heads, kv_heads, size, spans):
    """Positions, queries, and a cache in which every slot that no span uses is poisoned."""
    torch.manual_seed(0)
    config = replace(EMU35, layers=1, heads=heads, kv_heads=kv_heads, head_size=size)
    placement = Placement(torch.device(device), dtype, kv_cache=kv_cache)
    cache = Cache(config, placement, max(s.start + s.cached + s.rows for s in spans) + 70).layers[0]
    for part in cache:
        if part is not None and part.is_floating_point():
            part.fill_(torch.nan)
    for span in spans:
        slots = torch.arange(span.start, span.start + span.cached + span.rows, device=device)
        keys, values = torch.randn(2, len(slots), kv_heads, size, device=device).to(dtype)
        cache.write(slots, keys, values)
    rows = sum(span.rows for span in spans)
    positions = torch.randperm(cache.keys.shape[1], device=device).int()
    positions[[span.start for span in spans]] = -1
    return positions, 2 * torch.randn(rows, heads, size, device=device).to(dtype), cache


def tiles_of(spans, group, device):
    return torch.tensor([*cut_into_tiles(spans, group), Span(0, 0, 0, 0)], device=device)


@pytest.mark.parametrize(
    ("dtype", "kv_cache", "heads", "multiprocessors", "tolerance"),
    [
        (torch.float32, None, 16, 1, 1e-5),
        (torch.float32, None, 6, 15, 1e-5),  # a group that divides no tile
        (torch.float32, "int8", 16, 15, 1e-5),
        (torch.float16, None, 16, 132, 5e-3),  # more splits than blocks
    ],
)
def test_matches_plain_attention(dtype, kv_cache, heads, multiprocessors, tolerance):
    inputs = filled("cpu", dtype, kv_cache, heads, 2, 32, SPANS)
    with interpreted():
        found = kernel.attend(tiles_of(SPANS, heads // 2, "cpu"), multiprocessors, *inputs)
    expected = attention.attend(SPANS, *inputs)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def real_shapes(dtype, kv_cache):
    placement = Placement(torch.device("meta"), dtype, kv_cache=kv_cache)
    cache = Cache(replace(EMU35, layers=1), placement, 65_537).layers[0]
    queries = torch.empty(64, 64, 128, dtype=dtype, device="meta")
    positions = torch.empty(65_537, dtype=torch.int32, device="meta")
    return torch.empty(8, 6, dtype=torch.int64, device="meta"), 132, positions, queries, cache


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("kv_cache", [None, "int8"])
def test_compiles_for_the_real_model(architecture, kv_cache):
    with compiled_for(architecture) as kernels:
        kernel.attend(*real_shapes(torch.bfloat16, kv_cache))
    assert "mma" in kernels[0].asm["ptx"]  # on the tensor cores


@pytest.mark.slow
def test_float32_fits_the_smallest_shared_memory():
    with compiled_for(86) as kernels:
        kernel.attend(*real_shapes(torch.float32, None))
    assert "tf32" not in kernels[0].asm["ptx"]


def test_a_serial_pass_fills_an_h100():
    assert 2 * 8 * kernel.count_splits(tiles=2, kv_heads=8, wave=264) >= 132
    assert kernel.count_splits(tiles=256, kv_heads=8, wave=264) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("kv_cache", [None, "int8"])
@pytest.mark.parametrize("rows", [1, 64, 1000])
def test_on_a_gpu_at_full_size(kv_cache, rows):
    spans = [Span(0, rows, 1, 9000), Span(rows, rows, 11_000, 4100, by_position=1)]
    inputs = filled("cuda", torch.bfloat16, kv_cache, 64, 8, 128, spans)
    found = kernel.attend(tiles_of(spans, 8, "cuda"), 132, *inputs).float()
    expected = attention.attend(spans, *inputs).float()
    assert (found - expected).norm() / expected.norm() < 0.01
