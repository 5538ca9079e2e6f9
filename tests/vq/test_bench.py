import json

import pytest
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


@pytest.mark.slow
def test_the_benchmark_compares_the_same_picture_and_gives_json():
    figures = list(vq.figures(LITTLE, torch.device("cpu"), compile=False))
    json.dumps([figure.to_json() for figure in figures], allow_nan=False)
    found = {figure.id: figure.value for figure in figures}
    assert found["vq.agreement"] > 60
    assert found["vq.start.cold"] > 0
    assert "vq.start.warm" not in found
    assert 1 < found["vq.memory.growth"] <= 10
