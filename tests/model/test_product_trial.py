"""The trial of a low-bit product refuses a broken one, and passes a sound one."""

from functools import partial

import pytest
import torch

from emu_gen.model.cpu.processor import instruction_set
from emu_gen.model.linear import quantize
from emu_gen.model.lowbit import products, trial
from tests.faults import broken, plant

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, under the interpreter
needs_integer_kernel = pytest.mark.skipif(not instruction_set(), reason="needs x86 with AVX2")
DTYPES = torch.float32, torch.bfloat16, torch.float16


@pytest.fixture
def triton_product():
    """Under the interpreter. The other tests here run without Triton."""
    pytest.importorskip("triton")
    from tests.model.test_matmul_kernel import H100, interpreted_with_assembly, kernel

    def multiply(*arguments):
        with interpreted_with_assembly():
            return kernel.matmul(*arguments, H100)

    return products.TRITON._replace(multiply=multiply)


def passes(product, scheme, dtype=torch.float16, shape=(96, 1024)):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * shape[1] ** -0.5
    parts = quantize(weight, scheme)
    parts.pop("column_scale", None)
    return trial.try_product(product, parts, dtype, dtype)[0]


TRITON_FAULTS = {
    "a split not added": ("int4", "_add_splits", "split < splits", "split < splits - 1"),
    "a step dropped": ("int4", "_matmul", "in range(count)", "in range(count - (split == 0))"),
    "the last row lost": ("int8", "_matmul", "row < rows,", "row < rows - 1,"),
    "the last output lost": ("int8", "_matmul", "output < outputs", "output < outputs - 1"),
    "no scale": ("int8", "_matmul", "total *= ", "_ = "),
    "no zero": ("int4", "_matmul", "size, zero)", "size, zero * 0)"),
    "the first split's scales": ("int4", "_matmul", "(first + step) * outputs", "step * outputs"),
    "stale inputs": ("int8", "_matmul", "x += STEP", "x += 0"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", TRITON_FAULTS.values(), ids=TRITON_FAULTS)
def test_a_broken_triton_product_is_refused(monkeypatch, triton_product, fault):
    from emu_gen.model.kernels import matmul

    plant(monkeypatch, matmul, *fault[1:])
    assert not passes(triton_product, fault[0])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_the_sound_triton_product_passes(triton_product, scheme, dtype):
    assert passes(triton_product, scheme, dtype)


@pytest.mark.parametrize("lost", [slice(16, 32), slice(-1, None)], ids=["a tile", "the last"])
def test_lost_outputs_are_noticed_among_all_the_codes(lost):
    def multiply(*arguments):
        result = products.DEQUANTISING.multiply(*arguments)
        result[:, lost] = 0
        return result

    assert not passes(products.DEQUANTISING._replace(multiply=multiply), "int8", shape=(2**17, 32))


INTEGER_FAULTS = {
    "a group dropped": ("int8", "multiply_tile", "loop(0, self.groups)", "loop(1, self.groups)"),
    "no scale": ("int8", "multiply_tile", "total.value *= ", "_ = "),
    "no zero": ("int4", "multiply_tile", "total.value = zero.fma", "_ = zero.fma"),
    "no difference taken": ("int8", "round_group", "own - other", "own"),
    "partners not added": ("int4", "add_partners", " + b.load(STRIP)", ""),
    "the offset not taken off": ("int4", "round_group", "total * -offset", "total * 0"),
    "the last row lost": ("int8", "multiply_panel", "min(self.rows - 1)", "min(self.rows - 2)"),
    "no narrow tile": (
        "int8",
        "multiply_panel",
        "self.tile_rows[1:], 0)",
        "self.tile_rows[1:], 2)",
    ),
}


@needs_integer_kernel
@pytest.mark.parametrize("fault", INTEGER_FAULTS.values(), ids=INTEGER_FAULTS)
def test_a_broken_integer_product_is_refused(monkeypatch, fault):
    from emu_gen.model.cpu import integer_matmul

    monkeypatch.setattr(integer_matmul._matmul, "_variants", {})
    plant(monkeypatch, integer_matmul._Matmul, *fault[1:])
    assert not passes(products.CPU_INTEGER, fault[0])


@pytest.mark.parametrize("scale", [" * row_scale", " * scale.T"])
def test_an_fp8_product_with_a_scale_left_out_is_refused(scale):
    multiply = broken(products._scaled_mm, scale, "")
    assert not passes(products.SCALED_MM._replace(multiply=multiply), "fp8", shape=(32, 128))


def test_an_fp8_product_that_pairs_the_wrong_rows_is_refused():
    def multiply_pairs(x, weight, scale, dtype, partners):
        multiply = partial(products.SCALED_MM.multiply, weight=weight, scale=scale, dtype=dtype)
        return wrong(multiply, x, partners)

    wrong = broken(products.by_difference, "product[partners]", "product[partners - 1]")
    faulty = products.SCALED_MM._replace(multiply_pairs=multiply_pairs)
    assert not passes(faulty, "fp8", shape=(32, 128))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("product", "scheme"),
    [
        pytest.param("CPU_INTEGER", "int8", marks=needs_integer_kernel),
        pytest.param("CPU_INTEGER", "int4", marks=needs_integer_kernel),
        ("CPU_INT8", "int8"),
        ("CPU_INT4", "int4"),
        ("SCALED_MM", "fp8"),
    ],
)
def test_the_other_sound_products_pass(product, scheme, dtype):
    assert passes(getattr(products, product), scheme, dtype, (32, 128))
