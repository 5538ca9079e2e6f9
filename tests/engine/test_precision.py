"""What keeps rounded arithmetic true under guidance, and that it changes no promise."""

import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from emu_gen.checkpoint.convert import convert
from emu_gen.checkpoint.load import load_model
from emu_gen.checkpoint.preflight import inspect
from emu_gen.engine.branch import common_ending
from emu_gen.engine.fast_paths import CPU_KERNELS
from emu_gen.engine.forward import Forward
from emu_gen.engine.packing import pack
from emu_gen.engine.work import Feed
from emu_gen.families.catalog import DEMO
from emu_gen.model.adapted import AdaptedLinear
from emu_gen.model.cpu.processor import instruction_set
from emu_gen.model.linear import make_linear, quantize
from emu_gen.model.lowbit import products, trial
from emu_gen.model.lowbit.formats import dequantize
from emu_gen.options import ModelOptions
from emu_gen.parallel.collectives import alone
from emu_gen.parallel.shard import Summed
from emu_gen.sizes import Grid
from emu_gen.stream.rules import Rules
from tests.adapters import save_adapter
from tests.engines import CPU, checkpoint_of, finish, make_engine, make_runner, make_spec
from tests.systems import read_tensors

needs_integer_kernel = pytest.mark.skipif(not instruction_set(), reason="needs x86 with AVX2")


def test_each_paired_row_finds_its_token_in_the_next_feed():
    feeds = [Feed([9], 1, 0), Feed([1, 2, 3, 4], 5, 0, paired=[1, 3]), Feed([7, 2, 4], 20, 0)]
    assert pack(feeds).partners == [-1, -1, 6, -1, 7, -1, -1, -1]


@pytest.mark.parametrize(
    ("first", "second", "ending"),
    [("a fox.", "a box.", 3), ("ab", "cd", 1), ("b", "ab", 1), ("x" * 20, "x" * 20, 8)],
)
def test_the_prompts_common_ending(first, second, ending):
    assert common_ending([list(first.encode()), list(second.encode())]) == ending


@pytest.mark.parametrize(
    ("product", "scheme"),
    [
        pytest.param("CPU_INTEGER", "int8", marks=needs_integer_kernel),
        pytest.param("CPU_INTEGER", "int4", marks=needs_integer_kernel),
        ("SCALED_MM", "fp8"),
        ("DEQUANTISING", "fp8"),
    ],
)
def test_pairs_keep_a_small_difference_between_the_branches(monkeypatch, product, scheme):
    """Through an adapter and a rank's sum, which both have to pass the partners on."""
    monkeypatch.setattr(trial, "fast_product", lambda *_: getattr(products, product))
    weight, unconditional, difference = torch.randn(32, 128), *torch.randn(2, 4, 128)
    base = make_linear(weight, replace(CPU, quantize=scheme))
    assert base.product is getattr(products, product)
    linear = Summed(AdaptedLinear(base, torch.zeros(8, 128), torch.zeros(32, 8)))
    x = torch.cat([unconditional + difference / 100, unconditional])
    expected = difference / 100 @ dequantize(quantize(weight, scheme)).T

    def error(partners):
        with alone():
            result = linear(x, partners)
        return (result[:4] - result[4:] - expected).norm()

    assert error(torch.tensor([4, 5, 6, 7, -1, -1, -1, -1])) < error(None) / 10


@pytest.fixture(scope="module", params=["tiny", "tiny_flash"])
def int8(request):
    folder = request.getfixturevalue(request.param)
    return folder, make_engine(folder, [CPU_KERNELS], quantize="int8")


def scored(engine, spec, evict_at=(), chunk=256):
    """The answer and its log-probabilities, whose bits show any change in rounding."""
    engine.scheduler.prefill_chunk, job, steps = chunk, engine.submit(spec), 0
    while engine.busy:
        engine.step()
        if (steps := steps + 1) in evict_at and job in engine.scheduler.running:
            engine.scheduler.preempt(job)
    assert job.error is None
    return job.answer.tokens, job.logprobs()


@needs_integer_kernel
@settings(max_examples=10)
@given(
    masked=st.booleans(),
    window=st.integers(1, 20),
    lag=st.none() | st.integers(1, 3),
    evict_at=st.sets(st.integers(1, 30), min_size=1, max_size=3),
    chunk=st.sampled_from([15, 64, 256]),
)
def test_no_window_chunk_or_eviction_changes_a_bit(int8, masked, window, lag, evict_at, chunk):
    folder, engine = int8
    if masked or engine.runner.config.vertical_layers:
        # Forced runs that are long enough to be fed as prefill, and one at the picture's end.
        fixed = tuple(None if place in (2, 3, 80, 81, 90) else place for place in range(100))
        rules = Rules(Grid(10, 10), max_text_tokens=0, fixed_codes=fixed)
    else:
        rules = Rules(Grid(2, 2), needs_image=False, max_images=7, max_text_tokens=2)
    lag = None if engine.runner.config.vertical_layers else lag
    spec, window = make_spec(folder, rules=rules, logprobs=True, lag=lag), 1 if lag else window
    assert scored(engine, replace(spec, window=window), evict_at, chunk) == scored(engine, spec)


def test_every_token_that_both_branches_receive_is_paired(tiny, monkeypatch):
    engine, pairs = make_engine(tiny), []
    run = engine.runner.run

    def record(works):
        packed = pack([feed for work in works for feed in work.feeds])
        rows = [(row, partner) for row, partner in enumerate(packed.partners) if partner >= 0]
        pairs.extend((packed.tokens[row], packed.tokens[partner]) for row, partner in rows)
        return run(works)

    monkeypatch.setattr(engine.runner, "run", record)
    spec = make_spec(tiny, rules=Rules(Grid(2, 2), False, max_images=2, max_text_tokens=3))
    [job] = finish(engine, spec)
    received = job.branches[1].tokens[len(spec.prompt.unconditional) - 8 :]
    assert len(pairs) >= len(received) - 3  # The last code and what ends it may not be fed.
    assert pairs == [(token, token) for token in received[: len(pairs)]]


@torch.inference_mode()
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_residual_stream_holds_what_a_half_precision_could_not(tiny, dtype):
    """Two updates overflow float16 together, and in bfloat16 would erase what came before them."""
    runner = make_runner(tiny, dtype=dtype)
    runner.reserve(4)
    model = runner.forward.model
    first, second = model.layers[:2]
    model.layers = model.layers[:2]
    for linear, sign in ((first.out, 1), (first.down, 1), (second.out, -1), (second.down, -1)):
        linear.register_forward_hook(lambda _, x, y, sign=sign: torch.full_like(y, sign * 2**15))
    model.embedding = torch.randint_like(model.embedding, -8, 8)
    expected = model.norm(model.embedding[[5, 6]].float())
    torch.testing.assert_close(runner.forward([Feed([5, 6], 1, 0)]), expected)


@torch.inference_mode()
def states(model, lora=None, **placement):
    checkpoint = inspect(ModelOptions(model=model, lora=lora))
    placement = replace(CPU, quantize=checkpoint.scheme, **placement)
    forward = Forward(load_model(checkpoint, placement), placement)
    forward.reserve(65)
    return forward([Feed([checkpoint.config.first_code + 37 * n % 101 for n in range(64)], 1, 0)])


def cache_error(model, lora=None):
    exact = states(model, lora)
    return (states(model, lora, kv_cache="int8") - exact).norm() / exact.norm()


def with_an_outlier(path):
    """One pair of key channels becomes 32 times as large, and the function stays the same."""
    tensors = read_tensors(path)
    for name, gains in tensors.items():
        if "k_norm" in name or "q_norm" in name:
            gains.view(2, -1)[:, 3] *= 32 if "k_norm" in name else 1 / 32
    save_file(tensors, path, metadata={"format": "pt"})


@pytest.fixture(scope="module")
def outlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gains") / "demo"
    shutil.copytree(checkpoint_of(DEMO).fetch(), folder)
    for path in folder.glob("*.safetensors"):
        with_an_outlier(path)
    return folder


def test_a_large_key_gain_costs_the_int8_cache_nothing(outlier, monkeypatch):
    usual = cache_error(DEMO)
    assert cache_error(outlier) <= 1.2 * usual
    monkeypatch.setattr("emu_gen.model.transformer.Layer.fold_key_gains", lambda _: None)
    assert cache_error(outlier) > 3 * usual


def test_the_gains_of_a_converted_folder_are_folded(outlier, tmp_path):
    convert(checkpoint_of(outlier), tmp_path / "converted", None, CPU.device)
    assert cache_error(tmp_path / "converted") <= 1.2 * cache_error(DEMO)


@pytest.mark.slow
def test_the_gains_that_an_adapter_brings_are_folded(tiny, tmp_path):
    save_adapter(tiny, tmp_path, target_modules=["v_proj"], modules_to_save=["q_norm", "k_norm"])
    usual = cache_error(tiny, tmp_path)
    with_an_outlier(tmp_path / "adapter_model.safetensors")
    assert cache_error(tiny, tmp_path) <= 1.2 * usual


@torch.inference_mode()
@pytest.mark.parametrize("median", [1.0, 0.0])
def test_folding_changes_no_bit_of_the_function(tiny_flash, median):
    runner = make_runner(tiny_flash)
    runner.reserve(9)
    layer, feeds = runner.forward.model.layers[0], [Feed(range(8), 1, 0)]
    layer.k_norm.weight *= median
    layer.k_norm.weight[:3] = torch.tensor([-44, 0, 5])
    before = runner.forward(feeds)
    layer.fold_key_gains()
    assert torch.equal(runner.forward(feeds), before)
    assert (layer.k_norm.weight.abs().max() < 2) == bool(median)
