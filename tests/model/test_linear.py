"""Dense and quantised products, through the door that the loader uses."""

from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from emu_gen.errors import InputError
from emu_gen.model import linear
from emu_gen.model.config import EMU35
from emu_gen.model.kernels.cpu_matmul import cpu_matmul
from emu_gen.model.lowbit import products, trial
from emu_gen.model.lowbit.products import plain_product
from emu_gen.model.placement import Placement
from emu_gen.options import SCHEMES

CPU = Placement(torch.device("cpu"), torch.float32)
GPU = Placement(torch.device("cuda", 0), torch.bfloat16)


@pytest.fixture(autouse=True)
def no_earlier_trials(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(trial, "_verdicts", {})
    monkeypatch.setattr(trial, "_announced", set())


def make(scheme, shape=(80, 192), head=False, placement=CPU):
    weight = torch.randn(shape, device=placement.device) * (0.2 + torch.rand(shape[1])).to(
        placement.device
    )
    return weight, linear.make_linear(weight, replace(placement, quantize=scheme), head=head)


def distance(result, expected):
    return float((result - expected).norm() / expected.norm())


@pytest.mark.parametrize("rows", [1, 2, 4, 5, 33])
def test_large_float32_products_are_exact_for_any_rows(rows):
    weight, x = torch.randn(1028, 512), torch.randn(512, rows).T
    assert distance(cpu_matmul(x, weight), x.double() @ weight.double().T) < 1e-6


@pytest.mark.parametrize(("scheme", "limit"), [("int8", 0.015), ("fp8", 0.05), ("int4", 0.11)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(80, 192), (16, 32), (144, 256)])
def test_a_scheme_stays_near_the_exact_product(scheme, limit, dtype, shape):
    weight, made = make(scheme, shape, placement=replace(CPU, dtype=dtype))
    x = torch.randn(9, shape[1]).to(dtype)
    assert made(x).dtype == dtype
    assert distance(made(x), x.float() @ weight.T) < limit
    assert made.verdict.passed


@pytest.mark.parametrize(("scheme", "limit"), [("int8", 0.015), ("int4", 0.11)])
def test_other_processors_use_pytorchs_kernels(scheme, limit, monkeypatch):
    monkeypatch.setattr(products, "instruction_set", lambda: None)
    (weight, made), x = make(scheme), torch.randn(9, 192)
    assert distance(made(x), x @ weight.T) < limit
    assert made.verdict.passed
    assert f"PyTorch's {scheme} kernel" in made.verdict.detail


@pytest.mark.parametrize("scheme", SCHEMES)
def test_heads_keep_eight_bits_and_return_float32(scheme):
    weight, head = make(scheme, head=True, placement=replace(CPU, dtype=torch.bfloat16))
    x = torch.randn(3, 192)
    assert head.logits(x).dtype == torch.float32
    assert distance(head.logits(x), x @ weight.T) < 0.015


@pytest.mark.parametrize("scheme", SCHEMES)
def test_no_row_affects_another(scheme):
    _, made = make(scheme)
    x = torch.randn(7, 192)
    company = x * 1000
    company[3], company[4], company[5] = x[3], torch.nan, torch.inf
    assert torch.equal(made(company)[3], made(x)[3])
    torch.testing.assert_close(made(x[3:4])[0], made(x)[3])


@pytest.mark.parametrize("scheme", [None, *SCHEMES])
@pytest.mark.parametrize("head", [False, True])
def test_the_resident_size_is_the_predicted_one(scheme, head):
    _, made = make(scheme, head=head)
    held = sum(buffer.untyped_storage().nbytes() for buffer in made.buffers())
    assert held == linear.linear_bytes((80, 192), replace(CPU, quantize=scheme), head)


def test_the_34b_model_leaves_room_on_a_24_gb_card():
    placement = replace(GPU, quantize="int4")
    layer = sum(linear.linear_bytes(s, placement) for s in EMU35.layer_shapes().values())
    heads = sum(linear.linear_bytes(s, placement, True) for s in EMU35.head_shapes().values())
    assert EMU35.layers * layer + heads < 16.8 * 2**30


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("is_x86", [True, False])
def test_parts_at_odd_addresses_load(scheme, is_x86, monkeypatch):
    if not is_x86:
        monkeypatch.setattr(products, "instruction_set", lambda: None)

    def shifted(part):
        return torch.cat([part.flatten()[:1], part.flatten()])[1:].view_as(part)

    parts, x = linear.quantize(torch.randn(32, 128), scheme), torch.randn(2, 128)
    made = linear.linear_from_stored({n: shifted(p) for n, p in parts.items()}, scheme, CPU)
    assert distance(made(x), plain_product(x, parts)) < 0.01


@pytest.mark.parametrize("scheme", [None, *SCHEMES])
def test_one_graph_serves_every_layer_and_row_count(scheme):
    torch._dynamo.reset()
    backend = CompileCounterWithBackend("aot_eager")
    run = torch.compile(lambda layer, x: layer(x), backend=backend, fullgraph=True)
    shape = (1024, 512) if scheme is None else (80, 192)
    for rows in (9, 2, 130):
        (_, layer), x = make(scheme, shape), torch.randn(rows, shape[1])
        torch._dynamo.mark_dynamic(x, 0)
        assert torch.equal(run(layer, x), layer(x))
    assert backend.frame_count == 1


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_gpu_products_trace_with_any_number_of_rows(scheme):
    product = products.fast_product(scheme, GPU.device)
    weight, scale = product.arrange(linear.quantize(torch.randn(80, 192), scheme))
    weight, scale = weight.to("meta"), scale.to("meta")
    backend = CompileCounterWithBackend("eager")
    torch._dynamo.reset()
    traced = torch.compile(lambda x: product.multiply(x, weight, scale, x.dtype), backend=backend)
    for rows in (9, 2, 2048):
        x = torch.empty(rows, 192, dtype=torch.bfloat16, device="meta")
        torch._dynamo.mark_dynamic(x, 0)
        assert traced(x).shape == (rows, 80)
    assert backend.frame_count == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_fp8_on_a_cpu_is_the_arithmetic_of_the_gpu_path(dtype, monkeypatch):
    monkeypatch.setattr(trial, "fast_product", lambda *_: products.SCALED_MM)
    _, made = make("fp8", placement=replace(CPU, dtype=dtype))
    assert made.multiply is products.SCALED_MM.multiply, made.verdict


def test_fp8_on_a_cpu_says_once_that_it_is_slow(caplog):
    make("fp8"), make("fp8", (16, 32))
    assert len(caplog.messages) == 1
    assert "dequantised on every pass" in caplog.text


def _crashes(*arguments):
    raise RuntimeError("no kernel image")


def _one_output_wrong(*arguments):
    result = products.CPU_INT4.multiply(*arguments)
    result[:, 5] = 0
    return result


def _rows_leak(x, *arguments):
    return products.CPU_INT4.multiply(x + 0 * x.sum(), *arguments)


@pytest.mark.parametrize("multiply", [_crashes, _one_output_wrong, _rows_leak])
def test_a_faulty_product_says_so_and_steps_aside(multiply, monkeypatch, caplog):
    faulty = products.CPU_INT4._replace(multiply=multiply)
    monkeypatch.setattr(trial, "fast_product", lambda *_: faulty)
    (weight, first), (_, second) = make("int4"), make("int4")
    x = torch.randn(3, 192)
    assert distance(first(x), plain_product(x, linear.quantize(weight, "int4"))) < 1e-6
    assert len(caplog.messages) == 1
    assert "dequantised on every pass" in caplog.text
    [(name, passed, detail)] = linear.self_check(torch.nn.Sequential(first, second))
    assert (name, passed) == ("int4 matrix 80×192", False)
    assert "PyTorch's int4 kernel" in detail


def test_running_out_of_memory_is_not_taken_for_a_fault(monkeypatch):
    def multiply(*arguments):
        raise torch.OutOfMemoryError

    greedy = products.CPU_INT8._replace(multiply=multiply)
    monkeypatch.setattr(trial, "fast_product", lambda *_: greedy)
    with pytest.raises(torch.OutOfMemoryError):
        make("int8")


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (9, 0), (12, 0)])
def test_fp8_is_refused_before_ada(capability, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "the card")
    for scheme in SCHEMES:
        if scheme == "fp8" and capability in [(8, 0), (8, 6)]:
            with pytest.raises(InputError, match=r"quantize: fp8 .* can run int8 and int4"):
                linear.check_scheme(scheme, GPU.device)
        else:
            linear.check_scheme(scheme, GPU.device)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", [*EMU35.layer_shapes(), "code_head"])
def test_real_shapes_on_a_gpu_in_a_graph(scheme, name):
    if scheme == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs sm_89")
    shape, head = (EMU35.layer_shapes() | EMU35.head_shapes())[name], name == "code_head"
    weight, made = make(scheme, shape, head, GPU)
    assert made.verdict.passed, made.verdict
    parts, call = linear.quantize(weight, scheme, head=head), made.logits if head else made
    for rows in (2, 64, 128, 2048):
        x = torch.randn(rows, shape[1], device="cuda").to(torch.float32 if head else GPU.dtype)
        eager, graph = call(x), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = call(x)
        graph.replay()
        assert torch.equal(replayed, eager)
        assert distance(eager, plain_product(x, parts)) < 0.01
