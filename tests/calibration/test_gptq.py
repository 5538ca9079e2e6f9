import pytest
import torch

from emu_gen.model.lowbit import gptq
from emu_gen.model.lowbit.formats import dequantize, int4_levels, quantize


def example(outputs, inputs):
    """A weight, and inputs whose columns are correlated and of unequal sizes."""
    torch.manual_seed(0)
    mixing = torch.randn(inputs, inputs) * torch.logspace(0, -2, inputs)[:, None]
    x = torch.randn(4000, inputs) @ mixing * (0.5 + torch.rand(inputs))
    return torch.randn(outputs, inputs) * (0.5 + torch.rand(inputs)), x


def levels_as_published(weight, parts, second_moment):
    """Optimal Brain Quantization's step, with the inverse updated after each column."""
    weight, squares = weight.double(), second_moment.diagonal()
    damping = gptq.DAMPING * squares.mean() * torch.eye(len(squares))
    inverse = torch.linalg.inv((second_moment + damping).double())
    lowest, highest = (
        dequantize(parts | {"weight": torch.full_like(parts["weight"], byte)}).double()
        for byte in (0, 255)
    )
    step, levels = (highest - lowest) / 15, torch.empty_like(weight)
    for k in squares.argsort(descending=True):
        levels[:, k] = ((weight[:, k] - lowest[:, k]) / step[:, k]).round().clamp(0, 15)
        error = weight[:, k] - lowest[:, k] - levels[:, k] * step[:, k]
        weight = weight - error.outer(inverse[k] / inverse[k, k])
        inverse = inverse - inverse[:, k].outer(inverse[k] / inverse[k, k])
    return levels


@pytest.mark.parametrize("inputs", [96, 256, 320])  # groups of 32, 128 and 64
def test_the_levels_are_those_of_the_published_method(inputs):
    weight, x = example(32, inputs)
    parts = quantize(weight, "int4")
    ours = int4_levels(gptq.calibrated(weight, parts, x.T @ x)["weight"])
    # A weight halfway between two levels may round either way, and changes the rest of its row.
    assert (ours == levels_as_published(weight, parts, x.T @ x)).all(1).sum() >= 30


def test_only_the_levels_change_and_other_inputs_gain_too():
    weight, x = example(32, 256)
    plain = quantize(weight.bfloat16(), "int4")
    fitted = gptq.calibrated(weight.bfloat16(), plain, x[:2000].T @ x[:2000])
    assert [name for name in plain if not torch.equal(plain[name], fitted[name])] == ["weight"]
    before, after = ((x[2000:] @ (dequantize(p) - weight).T).norm() for p in (plain, fitted))
    assert after < 0.6 * before


def test_a_matrix_that_saw_only_zeros_keeps_its_plain_levels():
    weight, _ = example(32, 128)
    plain = quantize(weight, "int4")
    fitted = gptq.calibrated(weight, plain, torch.zeros(128, 128))
    assert torch.equal(fitted["weight"], plain["weight"])
