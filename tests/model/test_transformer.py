import pytest
import torch

from emu_gen.engine.work import Feed
from tests.checkpoints import read_data
from tests.engines import make_runner, qwen3


@torch.inference_mode()
def logits(runner, feeds):
    runner.reserve(2000)
    hidden, model = runner.forward(feeds), runner.forward.model
    return torch.cat([model.text_logits(hidden), model.code_logits(hidden)], dim=1)


def some_ids(count, seed=0):
    return torch.randint(1000, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def test_logits_match_baai(small):
    expected = read_data("parts.json")["logits"]
    found = logits(make_runner(small), [Feed(expected["ids"], 1, 0)])
    assert found.shape[1] == 282_926
    assert found.argmax(1).tolist() == expected["argmax"]
    values = torch.tensor(expected["values"])
    torch.testing.assert_close(found[:, expected["columns"]], values, atol=1e-4, rtol=0)


def test_packed_sequences_fed_in_pieces_match_qwen3(tiny):
    runner, first, second = make_runner(tiny), some_ids(40), some_ids(25, seed=1)
    one = logits(runner, [Feed(first[:30], 1, 0), Feed(second[:1], 100, 0)])
    two = logits(runner, [Feed(second[1:], 100, 1), Feed(first[30:31], 1, 30)])
    three = logits(runner, [Feed(first[31:], 1, 31)])
    found = [torch.cat([one[:30], two[24:], three]), torch.cat([one[30:], two[:24]])]
    for ids, ours in zip((first, second), found, strict=True):
        theirs = qwen3(tiny)(torch.tensor([ids])).logits[0]
        torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)


@pytest.mark.parametrize("kv_cache", [None, "int8"])
def test_rolled_back_tokens_and_unused_slots_leave_no_trace(tiny, kv_cache):
    runner, ids = make_runner(tiny, kv_cache=kv_cache), some_ids(20)
    clean = logits(runner, [Feed(ids, 1, 0)])
    with torch.inference_mode():
        for layer in runner.forward.cache.layers:
            for part in layer:
                if part is not None and part.is_floating_point():
                    part.fill_(torch.nan)
    logits(runner, [Feed(ids[:10] + some_ids(30, seed=5), 1, 0)])
    torch.testing.assert_close(logits(runner, [Feed(ids[10:], 1, 10)]), clean[10:])


def test_int8_cache_stays_close_across_its_blocks(tiny):
    ids = some_ids(700)
    exact = logits(make_runner(tiny), [Feed(ids, 1, 0)])
    runner = make_runner(tiny, kv_cache="int8")
    rounded = torch.cat([logits(runner, [Feed(ids[n : n + 350], 1, n)]) for n in (0, 350)])
    assert runner.forward.cache.layers[0].keys.dtype == torch.int8
    assert 0 < (rounded - exact).norm() / exact.norm() < 0.02


def test_growing_the_cache_keeps_what_it_holds(tiny):
    runner, ids = make_runner(tiny), some_ids(12)
    whole = logits(runner, [Feed(ids, 1, 0)])
    runner.reserve(5000)
    torch.testing.assert_close(logits(runner, [Feed(ids[8:], 1, 8)]), whole[8:])


def test_bfloat16_stays_close(tiny):
    feeds = [Feed(some_ids(30), 1, 0)]
    exact = logits(make_runner(tiny), feeds)
    half = logits(make_runner(tiny, dtype=torch.bfloat16), feeds)
    assert half.dtype == torch.float32
    assert 0 < (half - exact).norm() / exact.norm() < 0.03
