import pytest
import torch

from emu_gen.model import attention
from emu_gen.model.attention import Span
from emu_gen.model.cache import LayerCache

KV_HEADS, GROUP, SIZE, SLOTS = 2, 8, 16, 200


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_an_int8_level_never_wraps_around(monkeypatch):
    """Compiled code may take the scale from a value rounded to bfloat16, and divide the exact one.

    Here the largest value is underestimated by 1%, which would give the level 128.
    """
    amax = torch.Tensor.amax
    monkeypatch.setattr(torch.Tensor, "amax", lambda x, dim: 0.99 * amax(x, dim))
    shape = KV_HEADS, SLOTS, SIZE
    levels = [torch.zeros(shape, dtype=torch.int8) for _ in range(2)]
    cache = LayerCache(*levels, torch.zeros(shape[:2]), torch.zeros(shape[:2]))
    new = noise(SLOTS, KV_HEADS, SIZE)
    cache.write(torch.arange(SLOTS), new, -new)
    assert (int(cache.keys.min()), int(cache.keys.max())) == (-127, 127)
    restored = cache.keys * cache.key_scales[..., None]
    torch.testing.assert_close(restored, new.transpose(0, 1), atol=0.05, rtol=0)
    assert torch.equal(cache.values, -cache.keys)


@pytest.mark.parametrize("is_block", [False, True])
@pytest.mark.parametrize("rows", [1, 65, 129])
def test_plain_attention_folds_the_group_and_expands_no_keys(rows, is_block, monkeypatch):
    """For keys with a stride of 0, CUDA's efficient kernel masks row 65, 129 and so on wrongly."""
    sdpa, cached = attention.scaled_dot_product_attention, 30

    def strict(queries, keys, values, mask):
        assert queries.shape[:2] == keys.shape[:2]  # so that nothing is broadcast
        assert 0 not in keys.stride() + values.stride()
        return sdpa(queries, keys, values, mask)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", strict)
    cache = LayerCache(*(noise(KV_HEADS, SLOTS, SIZE, seed=seed) for seed in (1, 2)))
    queries, length = noise(rows, KV_HEADS * GROUP, SIZE), cached + rows
    spans = [Span(0, rows, 5, cached, length * is_block)]
    found = attention.attend(spans, torch.arange(SLOTS), queries, cache)

    keys, values = (part[:, 5 : 5 + length].repeat_interleave(GROUP, 0) for part in cache[:2])
    scores = queries.transpose(0, 1) @ keys.mT / SIZE**0.5
    if not is_block:
        scores += torch.full((rows, length), -torch.inf).triu(cached + 1)
    torch.testing.assert_close(found, (scores.softmax(-1) @ values).transpose(0, 1).flatten(1))
