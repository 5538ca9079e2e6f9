"""Quantising, and the stored form that every later release must read."""

import pytest
import torch

from emu_gen.bench.real_weights import plain_rounding
from emu_gen.errors import CheckpointError, OptionError
from emu_gen.model.lowbit import formats
from emu_gen.model.lowbit.formats import dequantize, quantize, relative_error, stored_shapes
from emu_gen.options import SCHEMES
from tests.checkpoints import weight as noise


def trained_like(shape=(96, 256)):
    """Bell-shaped, with rows and columns of unequal size."""
    bell = sum(noise("formats", str(n), shape) for n in range(4))
    sizes = (noise("formats", "sizes", shape) * shape[1] ** 0.5 / 2).exp()
    return (bell * sizes[:1] * sizes[:, :1]).bfloat16()


def same_bits(first, second):
    return first.keys() == second.keys() and all(
        torch.equal(first[name].cpu().view(torch.uint8), second[name].cpu().view(torch.uint8))
        for name in first
    )


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("head", [False, True])
@pytest.mark.parametrize("inputs", [96, 192, 256])
def test_the_parts_are_the_promised_ones_and_the_source_is_untouched(scheme, head, inputs):
    weight = trained_like((32, inputs)).float()
    parts = quantize(weight, scheme, head=head)
    assert {n: (p.shape, p.dtype) for n, p in parts.items()} == stored_shapes(
        weight.shape, scheme, head
    )
    assert torch.equal(weight, trained_like((32, inputs)).float())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_neither_the_chunks_nor_the_order_of_sums_change_a_bit(scheme, monkeypatch):
    weight = trained_like()
    expected = dequantize(quantize(weight, scheme))
    monkeypatch.setattr(formats, "row_chunks", lambda *_: [slice(0, 7), slice(7, None)])
    backwards = quantize(weight.flip(0, 1), scheme)
    assert torch.equal(dequantize(backwards).flip(0, 1), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_gpu_makes_the_same_bits(scheme):
    weight = trained_like((4096, 1024))
    on_gpu = quantize(weight, scheme, device=torch.device("cuda"))
    assert same_bits(on_gpu, quantize(weight, scheme))


def test_int4_is_nearer_than_plain_rounding():
    weight = trained_like().float()
    plain = (plain_rounding(weight) - weight).norm() / weight.norm()
    assert relative_error(weight, quantize(weight, "int4")) < 0.95 * plain


def test_int4_keeps_the_small_weights_that_meet_large_inputs():
    weight = trained_like().float()
    weight[:, 7] /= 10
    ours, plain = dequantize(quantize(weight, "int4")), plain_rounding(weight)
    assert (ours - weight)[:, 7].norm() < 0.25 * (plain - weight)[:, 7].norm()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_zero_and_constant_rows_survive_at_any_size(scheme, size):
    weight = torch.zeros(16, 64)
    assert not dequantize(quantize(weight, scheme)).any()
    weight[1], weight[2] = size, -size / 4
    restored = dequantize(quantize(weight, scheme))
    torch.testing.assert_close(restored, weight, rtol=0.01, atol=0)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_not_finite_is_refused(scheme, value):
    weight = trained_like()
    weight[50, 3] = value
    with pytest.raises(CheckpointError, match="NaN or infinite"):
        quantize(weight, scheme)


@pytest.mark.parametrize("shape", [(24, 64), (32, 48)])
def test_a_shape_that_no_kernel_takes_is_refused(shape):
    with pytest.raises(OptionError, match="{}×{}".format(*shape)):
        quantize(torch.ones(shape), "int8")


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dim", [0, 1])
def test_parts_can_be_cut_by_rows_and_by_columns(scheme, dim):
    parts = quantize(trained_like(), scheme)
    half = {name: part.chunk(2, dim)[-1] for name, part in parts.items()}
    assert torch.equal(dequantize(half), dequantize(parts).chunk(2, dim)[1])


def test_version_1_of_int4_by_hand():
    parts = {
        "weight": torch.tensor([[0xF0, 0x29]], dtype=torch.uint8),
        "scale": torch.tensor([[0.5, 2]]).bfloat16(),
        "zero": torch.tensor([[1, -1]]).bfloat16(),
        "column_scale": torch.tensor([[1, 2, 1, 0.5]]).bfloat16(),
    }
    assert dequantize(parts).tolist() == [[-3, 9, 1, -6.5]]
