"""The int8 and int4 kernel: run under the interpreter, and compiled for real cards."""

import itertools
import re
import subprocess
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch

from emu_gen.model.config import EMU35
from emu_gen.model.linear import quantize, stored_shapes
from emu_gen.model.lowbit.formats import dequantize
from emu_gen.model.lowbit.products import TRITON, plain_product, triton_parts
from tests.kernels import ARCHITECTURES, SHARED_MEMORY, compiled_for, interpreted

triton = pytest.importorskip("triton")
kernel = pytest.importorskip("emu_gen.model.kernels.matmul")
candidates = pytest.importorskip("emu_gen.model.kernels.candidates")
H100 = kernel.Card(132, 233_472, is_hopper=True)
T4 = kernel.Card(40, 65_536, has_tensor_cores=False)
RADEON = kernel.Card(48, 65_536, has_ptx=False)
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


@contextmanager
def interpreted_with_assembly():
    """Teaches the interpreter the kernel's two PTX instructions, and bfloat16 arithmetic."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def assembly(builder, code, constraints, values, types, is_pure, pack):
        form = r"{ \.reg \.b32 t; shr\.u32 t, \$1, (\w+); lop3\.b32 \$0, t, (\w+), (\w+), (\w+); }"
        shift, b, c, table = (np.uint32(int(n, 0)) for n in re.fullmatch(form, code).groups())
        a = np.ascontiguousarray(values[0].data).view(np.uint32) >> shift  # two words a register
        out = np.zeros_like(a)
        for case in range(8):
            if table >> case & 1:
                out |= (a if case & 4 else ~a) & (b if case & 2 else ~b) & (c if case & 1 else ~c)
        return type("Call", (), {"get_result": lambda _: TensorHandle(out.view("i2"), tl.int16)})

    def narrow(values):
        bits = torch.tensor(values, dtype=torch.float32).bfloat16().view(torch.uint16)
        return TensorHandle(bits.numpy(), tl.bfloat16)

    def widen(value):
        if not isinstance(value, TensorHandle) or value.dtype.scalar != tl.bfloat16:
            return value
        return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def through_float32(method, rounds=True):
        def call(builder, *args):
            result = method(builder, *map(widen, args))
            return narrow(result.data) if rounds and args[0].dtype.scalar == tl.bfloat16 else result

        return call

    additions = {
        "create_inline_asm": assembly,
        "get_bf16": lambda builder, value: narrow([value]),
        "create_fsub": through_float32(InterpreterBuilder.create_fsub),
        "create_fma": through_float32(InterpreterBuilder.create_fma),
        "create_dot": through_float32(InterpreterBuilder.create_dot, rounds=False),
    }
    with interpreted() as launched, patch.multiple(InterpreterBuilder, create=True, **additions):
        yield launched


def run(x, parts, dtype=None, card=H100):
    with interpreted_with_assembly() as launched:
        return kernel.matmul(x, *TRITON.arrange(parts), dtype or x.dtype, card), launched


def on_meta(shape, scheme, rows, dtype=torch.bfloat16):
    shapes = stored_shapes(shape, scheme)
    parts = {name: torch.empty(s, dtype=d, device="meta") for name, (s, d) in shapes.items()}
    with patch("emu_gen.model.lowbit.products.row_chunks", return_value=[]):
        return torch.empty(rows, shape[1], dtype=dtype, device="meta"), *TRITON.arrange(parts)


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize(
    ("rows", "shape", "dtype", "splits"),
    [
        (2, (80, 128 * 13), torch.bfloat16, True),  # the last split is shorter
        (2, (16, 32 * 37), torch.float16, True),  # more splits than are added at once
        (19, (144, 192), torch.float32, False),
        (33, (64, 64), torch.float16, False),
        (130, (144, 256), torch.bfloat16, False),
    ],
)
def test_gives_the_plain_product_whatever_the_padding(scheme, rows, shape, dtype, splits):
    parts = random_parts(scheme, shape)
    x = torch.randn(rows, shape[1]).to(dtype)
    x[0] = torch.nan
    result, launched = run(x, parts)
    expected = plain_product(x[1:], parts)
    assert ("_add_splits" in launched) == splits
    assert result.dtype == dtype
    assert (result[1:] - expected).abs().max() < TOLERANCES[dtype] * expected.abs().max()


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    "card", [H100, kernel.Card(128, 102_400), RADEON], ids=["Hopper", "Ada", "AMD"]
)
def test_every_byte_is_expanded_exactly(scheme, dtype, card):
    parts = {n: torch.ones(s, dtype=d) for n, (s, d) in stored_shapes((16, 32), scheme).items()}
    values = torch.arange(parts["weight"].numel()).to(torch.uint8).view(parts["weight"].dtype)
    parts["weight"] = values.view(-1, 16).T.contiguous()
    result, _ = run(torch.eye(32, dtype=dtype), parts, torch.float32, card)
    assert torch.equal(result.T, dequantize(parts))


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("rows", [2, 64, 128])
def test_the_real_shapes_fill_an_h100(scheme, rows):
    for shape in EMU35.layer_shapes().values():
        x, weight, _ = on_meta(shape, scheme, rows)
        tile = kernel.default_tile(x, H100)
        share = kernel.steps_a_block(x, weight, H100, tile)
        blocks = shape[0] // tile.outputs * triton.cdiv(weight.shape[1], share)
        assert blocks >= (2 if rows == 2 else 0.9) * H100.processors


def random_parts(scheme, shape, device="cpu"):
    torch.manual_seed(0)
    parts = quantize(
        torch.randn(shape, device=device) * torch.rand(shape[0], 1, device=device) + 0.1, scheme
    )
    parts.pop("column_scale", None)
    return parts


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_the_stored_parts_can_be_had_back(scheme):
    parts = random_parts(scheme, (48, 192))
    torch.testing.assert_close(triton_parts(*TRITON.arrange(parts)), parts, rtol=0, atol=0)


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("card", [H100, RADEON], ids=["Hopper", "AMD"])
def test_dequantising_in_pieces_gives_the_plain_product(scheme, dtype, card, monkeypatch):
    monkeypatch.setattr(kernel, "EXPANDED_WEIGHTS", 128 * 256)  # and a last piece of 16 outputs
    parts, x = random_parts(scheme, (144, 256)), torch.randn(5, 256).to(dtype)
    with interpreted_with_assembly() as launched:
        result = kernel.dequantise_then_multiply(x, *TRITON.arrange(parts), card)
    expected = plain_product(x, parts)
    assert launched == ["_expand"] * 2
    assert (result - expected).abs().max() < TOLERANCES[dtype] * expected.abs().max()


def int4pack_mm(x, packed, group, pairs):
    """Torch's CUDA kernel in plain words. A lane holds its part of a tensor core's 8×32 operand."""
    levels = torch.empty(8 * len(packed), x.shape[1])
    for lane, word, nibble in itertools.product(range(32), range(4), range(8)):
        first_input = 32 * word + 8 * (nibble % 4) + 2 * (lane % 4) + nibble // 4
        levels[lane // 4 :: 8, first_input::128] = packed[:, :, lane, word] >> 4 * nibble & 15
    scale, zero = pairs.float().repeat_interleave(group, 0).permute(2, 1, 0)
    return x.float() @ ((levels - 8) * scale + zero).T


def test_torchs_int4_kernel_is_given_our_memory_in_its_own_order(monkeypatch):
    monkeypatch.setattr(torch, "_weight_int4pack_mm", int4pack_mm)
    parts, x = random_parts("int4", (32, 384)), torch.randn(3, 384).bfloat16()
    result = candidates.run(candidates.TORCH_INT4, x, *TRITON.arrange(parts), x.dtype)
    torch.testing.assert_close(result, plain_product(x, parts), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("card", "scheme", "rows", "tiles", "others"),
    [
        (H100, "int4", 16, 3, ["torch int4pack"]),
        (H100, "int8", 16, 3, []),
        (H100, "int4", 128, 3, []),
        (H100, "int8", 256, 3, ["dequantise then cuBLAS"]),
        (RADEON, "int4", 16, 1, []),
        (RADEON, "int8", 256, 1, ["dequantise then cuBLAS"]),
        (T4, "int4", 16, 1, ["dequantise then cuBLAS"]),
        (T4, "int4", 128, 0, ["dequantise then cuBLAS"]),
    ],
)
def test_the_entrants_suit_the_card_and_the_rows(card, scheme, rows, tiles, others, monkeypatch):
    monkeypatch.setattr(candidates, "card_of", lambda _: card)
    x, weight, _ = on_meta((5120, 5120), scheme, rows)
    assert candidates.entrants(x, weight, x.dtype)[tiles:] == others


@pytest.mark.gpu
@pytest.mark.parametrize(("scheme", "rows"), [("int4", 8), ("int4", 256), ("int8", 256)])
def test_every_candidate_gives_the_plain_product_on_a_card(scheme, rows):
    dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    parts, x = random_parts(scheme, (8192, 5120), "cuda"), torch.randn(rows, 5120).to("cuda", dtype)
    (weight, scale), expected = TRITON.arrange(parts), plain_product(x, parts)
    for name in candidates.entrants(x, weight, dtype):
        result = candidates.run(name, x, weight, scale, dtype)
        assert (result - expected).norm() < 0.01 * expected.norm(), name


def compile_and_read(architecture, scheme, rows, dtype, tmp_path):
    card = kernel.Card(132, SHARED_MEMORY[architecture] + 1024, architecture == 90)
    card = T4 if architecture == 75 else card
    with compiled_for(architecture) as built:
        kernel.matmul(*on_meta(EMU35.layer_shapes()["down"], scheme, rows, dtype), dtype, card)
    (tmp_path / "cubin").write_bytes(built[0].asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "cubin"]
    assert "STACK:0 " in subprocess.check_output(command, text=True), "registers spill"
    return built[0].asm["ptx"]


# The narrowest tile, which serial decoding uses, and the one that needs the most shared memory.
@pytest.mark.parametrize(
    ("scheme", "rows"), [("int4", 2), pytest.param("int8", 128, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_compiles_to_tensor_cores_and_wide_loads(architecture, scheme, rows, tmp_path):
    ptx = compile_and_read(architecture, scheme, rows, torch.bfloat16, tmp_path)
    product = "wgmma.mma_async" if architecture == 90 else "mma.sync"
    # For Hopper's narrowest tile, Triton 3.6 takes the older instruction and 3.9 the newer.
    assert product in ptx or (rows <= 8 and "mma.sync" in ptx)
    assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", ptx)
    assert not re.search(r"cvt\.rn\.\w*f\d+\.[su]\d|\batom\.|\bred\.", ptx)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_hopper_waits_for_all_its_products_only_after_the_loop(scheme, tmp_path):
    ptx = compile_and_read(90, scheme, 128, torch.bfloat16, tmp_path)
    pending = re.findall(r"wgmma\.wait_group\.sync\.aligned (\d+)", ptx)
    assert pending.index("0") == len(pending) - 1 > 0


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_compiles_in_float16(scheme, tmp_path):
    assert "f32.f16.f16" in compile_and_read(89, scheme, 16, torch.float16, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2, 128])
@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_no_tile_spills_on_a_t4(scheme, rows, tmp_path):
    assert "fma" in compile_and_read(75, scheme, rows, torch.float16, tmp_path)
