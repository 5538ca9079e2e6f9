import json

import torch

from emu_gen.bench import vq
from emu_gen.bench.measure import peak_bytes
from tests.vq.networks import LITTLE


def test_peak_bytes_is_the_most_held_at_once():
    def work():
        kept = torch.empty(1000, dtype=torch.uint8)
        for _ in range(3):
            torch.empty(5000, dtype=torch.uint8)
        return kept

    assert peak_bytes(work, "cpu") == 6000


def test_the_benchmark_compares_the_same_picture_and_gives_json():
    result = json.loads(json.dumps(vq.measure(LITTLE, "cpu", (8, 8))))
    assert result["decibels_against_baseline"] > 60
    assert result["cold_start_seconds"] > 0
    assert result["warm_start_seconds"] is None
    small, large = result["memory_1x"], result["memory_10x"]
    assert (small["grid"], large["grid"]) == ([4, 4], [8, 20])
    assert small["peak_bytes"] < large["peak_bytes"] <= 10 * small["peak_bytes"]
    assert all(passed for _, passed, _ in result["checks"])
