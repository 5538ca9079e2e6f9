import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from vq_decoder import blocks, fast, norm, strips, winograd
from vq_decoder.blocks import Downsample, Head, Residual, Upsample
from vq_decoder.model import Codebook


@pytest.fixture(autouse=True)
def seeded_inference():
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        yield


def test_the_folded_upsample_is_exact_at_four_ninths_of_the_work():
    layer, x = Upsample(4).double(), torch.randn(1, 4, 40, 50).double()
    with FlopCounterMode(display=False) as plain:
        expected = layer(x)
    with FlopCounterMode(display=False) as folded:
        result = fast.run(layer, x, False)
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-13)
    assert folded.get_total_flops() / plain.get_total_flops() == pytest.approx(4 / 9, rel=0.05)


@pytest.mark.parametrize("size", [(1, 1), (4, 8), (9, 7), (18, 5), (3, 30)])
def test_winograd_is_the_same_conv(monkeypatch, size):
    monkeypatch.setattr(winograd, "_TILES_AT_ONCE", 3)
    layer, x = blocks.conv3x3(5, 3).double(), torch.randn(1, 5, *size).double()
    expected = F.conv2d(x, layer.weight, padding=1)
    torch.testing.assert_close(winograd.conv(layer, x), expected, rtol=0, atol=1e-12)


def test_attention_in_chunks_is_the_whole_softmax(monkeypatch):
    monkeypatch.setattr(blocks, "_QUERIES_AT_ONCE", 4)
    q, k, v = torch.randn(3, 2, 32, 3, 5)
    weights = (q.flatten(2).mT @ k.flatten(2) / 32**0.5).softmax(2)
    torch.testing.assert_close(blocks.attend(q, k, v), (v.flatten(2) @ weights.mT).view_as(v))


def test_a_code_is_the_largest_dot_product_and_not_the_nearest_row(monkeypatch):
    monkeypatch.setattr("vq_decoder.model.SCORES_AT_ONCE", 4)
    table = Codebook(2, 2)
    table.embedding.weight.copy_(torch.tensor([[1.0, 1.0], [9.0, 0.0]]))
    latents = torch.tensor([[1.0, 1.0], [0.0, 1.0], [1.0, 0.0]]).T.reshape(1, 2, 1, 3)
    assert table.search(latents).tolist() == [[[1, 0, 1]]]


def test_the_norm_stays_exact_on_a_large_flat_picture_far_from_zero():
    layer = blocks.group_norm(32)
    x = torch.full((1, 32, 384, 384), 100.1).contiguous(memory_format=torch.channels_last)
    x[:, :, :40] += torch.randn(1, 32, 40, 384)
    expected = F.group_norm(x.double().contiguous(), 32, eps=1e-6).float()
    result = norm.normalise(x, layer, fused=False, silu=False)
    torch.testing.assert_close(result, expected, rtol=0, atol=2e-4)


LAYERS = {
    "residual": lambda: Residual(32, 32),
    "widening": lambda: Residual(32, 64),
    "upsample": lambda: Upsample(32),
    "downsample": lambda: Downsample(32),
    "head": lambda: Head(blocks.group_norm(32), blocks.conv3x3(32, 3)),
    "1x1": lambda: nn.Conv2d(32, 8, 1),
}


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("kind", LAYERS)
def test_strips_leave_no_seams(kind, layout):
    layer = LAYERS[kind]()
    # In float32, the plain upsample is itself up to 3e-5 from the true value on these inputs.
    exact = copy.deepcopy(layer).double()
    for height in (6, 8, 14) if kind == "downsample" else (5, 8, 14):
        # The ramp gives each strip other statistics than the whole has.
        x = torch.randn(1, 32, height, 6) + torch.arange(height)[:, None]
        result = strips.run(layer, x.clone(memory_format=layout), rows=4)
        torch.testing.assert_close(result, exact(x.double()).float(), rtol=0, atol=2e-5)
