"""The kernels that LLVM compiles for x86, against plain torch, in each instruction set at hand."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from emu_gen.engine.fast_paths import CPU_KERNELS
from emu_gen.engine.work import Feed
from emu_gen.model import attention
from emu_gen.model.attention import Span
from emu_gen.model.cache import Cache
from emu_gen.model.config import ModelConfig
from emu_gen.model.cpu import processor
from emu_gen.model.lowbit.formats import dequantize, quantize
from emu_gen.model.lowbit.products import by_difference, plain_product
from emu_gen.model.transformer import EAGER, Layer, RMSNorm
from tests.engines import CPU, finish, make_engine, make_runner, make_spec, tokens_of

if not processor.supported():
    pytest.skip("needs an x86 processor with AVX2", allow_module_level=True)

from emu_gen.model.cpu import attention as cpu_attention
from emu_gen.model.cpu import integer_matmul, jit, layer
from emu_gen.model.cpu.top_k import top_k

SETS = list(processor.supported())
if SETS[0].name == "AVX-512 VNNI":  # AVX-VNNI's arithmetic, in the encoding that this processor has
    SETS.append(SETS[0]._replace(name="narrow VNNI", lanes=8))


@pytest.fixture(params=SETS, ids=lambda one: one.name)
def instructions(request, monkeypatch):
    monkeypatch.setattr(processor, "instruction_set", lambda: request.param)


@pytest.fixture(autouse=True)
def three_threads():
    """They divide no size here evenly."""
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


def matrix(scheme, shape):
    parts = quantize(torch.randn(shape), scheme)
    parts.pop("column_scale", None)
    return parts


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("shape", [(16, 32), (336, 384)])
def test_inputs_that_need_no_rounding_give_the_exact_product(instructions, scheme, shape):
    parts = matrix(scheme, shape)
    if scheme == "int8":
        parts["weight"][0], parts["weight"][1] = 127, -127
    x = torch.randint(-127, 128, (17, shape[1])).float()
    x[:, ::32], x[0], x[1] = 127, 127, -127  # the largest sums, which 16 bits would not hold
    x *= 2.0 ** torch.randint(-9, 9, (17, 1))
    arranged, expected = integer_matmul.arrange(parts), x.double() @ dequantize(parts).double().T
    whole = integer_matmul.matmul(x, *arranged)
    assert ((whole - expected).abs().amax(1) / expected.abs().amax(1)).max() < 2e-6
    for rows in range(8):
        assert torch.equal(integer_matmul.matmul(x[3 : 3 + rows], *arranged), whole[3 : 3 + rows])


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("shape", [(16, 32), (336, 384)])
def test_the_kernel_pairs_rows_with_the_bits_of_the_plain_code(instructions, scheme, shape):
    weight, scale = integer_matmul.arrange(matrix(scheme, shape))
    x, partners = torch.randn(7, shape[1]), torch.tensor([-1, 4, 5, -1, -1, -1, 3])
    x[0] = torch.nan  # a row that is nobody's partner
    expected = by_difference(
        partial(integer_matmul.matmul, weight=weight, scale=scale), x, partners
    )
    assert torch.equal(integer_matmul.matmul(x, weight, scale, partners)[1:], expected[1:])


def test_an_outlier_costs_only_its_own_group_precision():
    parts, x = matrix("int8", (16, 1024)), torch.randn(4, 1024)
    parts["weight"][:, :64], x[:, 0] = 0, 1e4
    expected = plain_product(x, parts)
    error = integer_matmul.matmul(x, *integer_matmul.arrange(parts)) - expected
    assert error.norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_an_overflow_reaches_its_own_row_and_zeros_stay_zeros(scheme):
    x = torch.zeros(3, 384)
    x[0, 5], x[1, 200] = torch.nan, -torch.inf
    result = integer_matmul.matmul(x, *integer_matmul.arrange(matrix(scheme, (16, 384))))
    assert not result[:2].isfinite().any()
    assert not result[2].any()


def test_the_kernel_compiles_for_every_instruction_set():
    dtypes = [torch.float32, torch.int64, torch.uint8, torch.bfloat16, torch.float32, torch.int32]
    dtypes += [None] * 3
    for one in set(processor.INSTRUCTION_SETS) - set(SETS):
        source = integer_matmul._matmul.source(one, dtypes, {"is_int4": False, "group": 64})
        assert jit._compile(source, one).address.value


def poisoned_cache(config, kv_cache, slots):
    cache = Cache(config, replace(CPU, kv_cache=kv_cache), slots).layers[0]
    for part in cache:
        if part is not None:
            part.fill_(torch.nan if part.is_floating_point() else 0)
    return cache


@pytest.mark.parametrize("kv_cache", [None, "int8"])
@pytest.mark.parametrize(("group", "size"), [(8, 128), (5, 16)])
def test_attention_is_the_plain_one_and_reads_no_other_slot(instructions, kv_cache, group, size):
    cache = poisoned_cache(ModelConfig(8, 4, 32, 32, 1, 2 * group, 2, size), kv_cache, 400)
    spans = [Span(0, 1, 1, 0), Span(1, 11, 5, 59), Span(12, 10, 80, 57, 67), Span(22, 1, 206, 193)]
    spans.append(Span(23, 10, 150, 40, by_position=1))
    spans.append(Span(33, 3, 206, 150, by_position=1))
    positions = torch.randperm(400).int()
    positions[[150, 206]] = -1
    for span in spans:
        keys, values = torch.randn(2, span.length, 2, size)
        cache.write(torch.arange(span.length) + span.start, 4 * keys, values)
    queries = torch.randn(37, 2 * group, size)
    found = cpu_attention.attend(cpu_attention.tile_table(spans, 400), positions, queries, cache)
    expected = attention.attend(spans, positions, queries, cache)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


def test_a_sequence_past_the_end_of_the_cache_is_refused(tiny):
    runner = make_runner(tiny, [CPU_KERNELS], quantize="int8")
    with pytest.raises(IndexError, match="past the end"):
        runner.forward([Feed([1, 2], runner.slots - 1, 0)])


@pytest.mark.parametrize("kv_cache", [None, "int8"])
def test_the_fused_layer_is_the_plain_one(instructions, kv_cache):
    config = ModelConfig(8, 4, 96, 160, 1, 6, 2, 32)
    one = Layer(config)
    for module in list(one.children()):
        scale = 1 if isinstance(module, RMSNorm) else 0.3
        module.weight = scale * torch.randn(module.weight.shape)
    x, update, attended = torch.randn(5, 96), torch.randn(5, 96), torch.randn(5, 192)
    (cos, sin), slots = torch.randn(2, 5, 1, 32), torch.tensor([7, 1, 2, 9, 4])
    results, partners = [], torch.tensor([-1, 3, 4, -1, -1])
    for functions in (layer.FUSED, EAGER):
        cache = poisoned_cache(config, kv_cache, 10)
        before = functions.before(one, x, update, cos, sin, slots, partners, cache)
        results.append([*before, *functions.after(one, x, attended, partners), *cache])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("k", [1, 50, 1000, 1024])
def test_top_k_is_torchs_with_ties_and_overflows(instructions, k):
    scores = torch.randn(8, 1024)
    scores[1], scores[2], scores[3] = scores[1].round(), scores[2] - 100, 0
    scores[4, 20:], scores[5, 900], scores[6, 70], scores[7] = (
        *(-torch.inf, -torch.nan, torch.inf, torch.nan),
    )
    kept, ids = top_k(scores, k)
    assert all(len(set(row)) == k for row in ids.tolist())
    expected = scores.topk(k).values
    torch.testing.assert_close(kept.topk(k).values, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("scheme", "kv_cache"), [("int8", None), ("int4", "int8")])
def test_any_window_batch_and_thread_count_gives_the_same_ids(tiny, scheme, kv_cache):
    engine = make_engine(tiny, None, quantize=scheme, kv_cache=kv_cache)
    assert [check[:2] for check in engine.runner.checks] == [(CPU_KERNELS, True)]
    spec = make_spec(tiny, grid=(8, 9))
    other = make_spec(tiny, "long " * 40, window=33, seed=4)
    together = finish(engine, replace(spec, window=13), other)[0].answer.tokens
    torch.set_num_threads(1)
    assert together == tokens_of(make_engine(tiny, None, quantize=scheme, kv_cache=kv_cache), spec)


@torch.inference_mode()
def test_diagonals_see_the_same_tokens_as_on_the_plain_path(tiny_flash):
    feed = Feed(range(600, 630), 1, 0, range(30), blocks=(1, 2, 3, 11), prefix=13)
    states = []
    for paths in ([CPU_KERNELS], []):
        runner = make_runner(tiny_flash, paths)  # unquantised, so that nothing is rounded
        runner.reserve(40)
        assert runner.forward.cpu_kernels == bool(paths)
        states.append(runner.forward([feed]))
    torch.testing.assert_close(*states, atol=1e-4, rtol=0)


def test_a_wrong_kernel_says_so_and_steps_aside(tiny, monkeypatch, caplog):
    monkeypatch.setattr(cpu_attention, "attend", lambda tiles, queries, cache: queries.flatten(1))
    engine = make_engine(tiny, None, quantize="int8")
    assert "Not using the CPU kernels" in caplog.text
    plain = make_engine(tiny, quantize="int8")
    assert tokens_of(engine, make_spec(tiny)) == tokens_of(plain, make_spec(tiny))
