"""Each trial refuses its fast path when that is broken, and passes it in every precision."""

import importlib
import itertools
from pathlib import Path

import pytest
import torch

import emu_gen.demo
from emu_gen.engine import fast_paths
from emu_gen.engine.fast_paths import COMPILED, CPU_KERNELS, GRAPHS, KERNEL, SAMPLING
from emu_gen.engine.graphs import Graphs
from emu_gen.engine.packing import split_table
from emu_gen.model import attention, compiled
from emu_gen.model.cpu.processor import instruction_set
from tests.engines import make_runner
from tests.faults import broken, plant
from tests.kernels import interpreted

pytest.importorskip("triton")

from tests.model.test_matmul_kernel import interpreted_with_assembly

kernel = pytest.importorskip("emu_gen.model.kernels.attention")
sampling_kernel = pytest.importorskip("emu_gen.engine.sampling_kernel")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, under the interpreter

DEMO = Path(emu_gen.demo.__file__).parent / "model"  # Trained weights have outliers.
PRECISIONS = [
    {"dtype": dtype, "quantize": quantize, "kv_cache": kv_cache}
    for dtype, quantize, kv_cache in itertools.product(
        (torch.float32, torch.bfloat16, torch.float16),
        (None, "int8", "int4", "fp8"),
        (None, "int8"),
    )
]
# Faults are planted where the trials allow the most for rounding.
LOOSEST = {"dtype": torch.float16, "quantize": "fp8", "kv_cache": "int8"}


def name_of(precision):
    return "-".join(str(value).removeprefix("torch.") for value in precision.values())


def each(faults, quick):
    """Parametrises `fault`. All but the first `quick` are slow tests."""
    slow = list(faults)[quick:]
    cases = [pytest.param(faults[n], id=n, marks=[pytest.mark.slow] * (n in slow)) for n in faults]
    return pytest.mark.parametrize("fault", cases)


def assert_refused(runner):
    """For its results, since a planted fault that only crashes would show nothing."""
    *earlier, last = runner.checks
    assert all(verdict.passed for verdict in earlier), earlier
    assert not last.passed and "differs from the plain path" in last.detail, last


def assert_passed(runner, *paths):
    assert {one.name for one in runner.checks if one.passed} == set(paths), runner.checks


SPLIT, JOIN = "attend_split", "join_splits"
ATTENTION_FAULTS = {
    "only the last block": (SPLIT, "tl.exp2(peak - new_peak)", "tl.exp2(peak - new_peak) * 0"),
    "earlier blocks not rescaled": (SPLIT, "result * decay[:, None]", "result"),
    "the last block dropped": (SPLIT, "split * share, last,", "split * share, last - BLOCK + 1,"),
    "one key too many": (SPLIT, "cached + token + 1", "cached + token + 2"),
    "one key too few": (SPLIT, "index < last", "index < last - 1"),
    "a diagonal is causal": (SPLIT, "cached + token + 1, seen_by_all", "cached + token + 1, 0"),
    "a wavefront is causal": (SPLIT, "theirs[None, :] <= own", "0 * theirs[None, :] <= own"),
    "a wavefront hides the token itself": (
        SPLIT,
        "<= own[:, None]",
        "< own[:, None]",
    ),
    "every span goes by position": (SPLIT, "tl.load(tiles + 5)", "(tl.load(tiles + 5) | 1)"),
    "another sequence's positions": (SPLIT, "positions += tl.load(tiles + 2)", "pass"),
    "no softmax scale": (SPLIT, ") * scale", ")"),
    "no key scale": (SPLIT, "scores *= tl.load", "_ = tl.load"),
    "no value scale": (SPLIT, "weights *= tl.load", "_ = tl.load"),
    "the keys' scales for the values": (SPLIT, "value_scales + start", "key_scales + start"),
    "another head's keys": (SPLIT, "head.to(tl.int64) * slots", "0 * slots"),
    "no running maximum": (SPLIT, "tl.maximum(peak, tl.max(scores, 1))", "peak * 0"),
    "the last split not added": (JOIN, "split < splits", "split < tl.maximum(splits - 1, 1)"),
    "only eight splits added": (JOIN, "split < splits", "split < tl.minimum(splits, 8)"),
    "splits weighed alike": (JOIN, "tl.exp2(logs - tl.max(logs, 0))", "used.to(tl.float32)"),
}


@each(ATTENTION_FAULTS, quick=1)
def test_a_broken_attention_kernel_is_refused(tiny, monkeypatch, fault):
    plant(monkeypatch, kernel, *fault)
    with interpreted():
        runner = make_runner(tiny, [KERNEL], dtype=torch.float16, kv_cache="int8")
    assert_refused(runner)
    assert not runner.forward.kernel


@pytest.mark.slow
@pytest.mark.parametrize("precision", [p for p in PRECISIONS if not p["quantize"]], ids=name_of)
def test_the_sound_attention_kernel_passes(tiny, monkeypatch, precision):
    # The interpreter cannot cast an integer to bfloat16 in one step.
    plant(monkeypatch, kernel, SPLIT, "other=0).to(", "other=0).to(tl.float32).to(")
    with interpreted_with_assembly():  # which teaches it arithmetic in bfloat16 too
        assert_passed(make_runner(tiny, [KERNEL], **precision), KERNEL)


BEFORE, AFTER = "before_attention", "after_attention"
LAYER_FAULTS = {
    "no write to the cache": (BEFORE, "cache.write(", "("),
    "a write to a copy": (
        BEFORE,
        "cache.write(",
        "cache._replace(values=cache.values.clone()).write(",
    ),
    "scales not written": (
        BEFORE,
        "cache.write(",
        "cache._replace(key_scales=cache.key_scales.clone()).write(",
    ),
    "slots off by one": (BEFORE, "write(slots,", "write(slots + 1,"),
    "the last row not written": (
        BEFORE,
        "write(slots, rotate(self.k_norm(k), cos, sin), v)",
        "write(slots[:-1], rotate(self.k_norm(k), cos, sin)[:-1], v[:-1])",
    ),
    "a stray write": (BEFORE, "cache.write(", "cache.write(slots + 500, k, v), cache.write("),
    "keys not rotated": (BEFORE, "rotate(self.k_norm(k), cos, sin)", "self.k_norm(k)"),
    "queries rotated backwards": (BEFORE, "q_norm(q), cos, sin", "q_norm(q), cos, -sin"),
    "no norm of the queries": (BEFORE, "self.q_norm(q)", "q"),
    "the update not added": (BEFORE, "x + update", "x"),
    "attention not added": (AFTER, "x + self.out(attended, partners)", "x"),
    "gate and up swapped": (AFTER, "gate, up =", "up, gate ="),
    "one row lost": (AFTER, "* up,", "* up * (torch.arange(len(x)) != 40)[:, None],"),
    "a row count baked in": (AFTER, "* up,", "* up * (len(x) == 61),"),
}


def compile_as(monkeypatch, change):
    """Stands in for the compiler, which gives `change(half)` for each half of a layer."""

    def stand_in(half, **_):
        def run(*arguments):
            return changed(*arguments)

        changed, run.failure = change(half), None
        return run

    monkeypatch.setattr(compiled, "Compiled", stand_in)


@each(LAYER_FAULTS, quick=2)
@pytest.mark.parametrize("weights", ["noise", "trained"])
def test_a_broken_compiled_layer_is_refused(tiny, monkeypatch, weights, fault):
    name, *change = fault
    compile_as(monkeypatch, lambda half: broken(half, *change) if half.__name__ == name else half)
    runner = make_runner(tiny if weights == "noise" else DEMO, [COMPILED], **LOOSEST)
    assert_refused(runner)
    assert runner.forward.compiled is None


def test_a_compiled_layer_that_keeps_the_first_layers_weights_is_refused(tiny, monkeypatch):
    first = {}
    compile_as(monkeypatch, lambda f: lambda layer, *rest: f(first.setdefault(f, layer), *rest))
    assert_refused(make_runner(tiny, [COMPILED], **LOOSEST))


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS, ids=name_of)
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_a_layer_that_keeps_more_bits_passes(monkeypatch, precision):
    """As fused code does, it rounds only where a value goes to memory: around the products."""

    def widen(half):
        def run(layer, *arguments):
            dtype = arguments[1].dtype
            modules = [layer.qkv, layer.out, layer.gate_up, layer.down]
            hooks = [
                m.register_forward_pre_hook(lambda _, x: (x[0].to(dtype), x[1])) for m in modules
            ]
            hooks += [m.register_forward_hook(lambda _, x, y: y.float()) for m in modules]
            x, result = half(layer, arguments[0], arguments[1].float(), *arguments[2:])
            for hook in hooks:
                hook.remove()
            return x, result.to(dtype)

        return run

    compile_as(monkeypatch, widen)
    assert_passed(make_runner(DEMO, [COMPILED], **precision), COMPILED)


@pytest.mark.slow
@pytest.mark.parametrize("precision", [PRECISIONS[n] for n in (0, 9, 15, 20)], ids=name_of)
def test_the_layer_that_inductor_compiles_passes(precision):
    assert_passed(make_runner(DEMO, [COMPILED], **precision), COMPILED)


@pytest.fixture
def plain_kernel(monkeypatch):
    def kernel_attention(forward, tiles, *_):
        spans = [attention.Span(*tile) for tile in tiles.tolist() if tile[1]]
        return lambda queries, cache: attention.attend(
            spans, forward.cache.positions, queries, cache
        )

    monkeypatch.setattr(fast_paths.Forward, "kernel_attention", kernel_attention)


def stale(*parts):
    """A replay for which some of x, the tiles, the positions and the slots are the capture's."""

    def replay(step, captured, given):
        inputs = [[x, *split_table(table, len(x))] for x, table in (given, captured)]
        x, *table = (inputs[n in parts][n] for n in range(5))
        return step(x, torch.cat([part.flatten() for part in table]))

    return replay


def writing_to_an_old_cache(step, captured, given):
    cache = step.__self__.cache
    layers = list(cache.layers)
    cache.layers[-1] = layers[-1]._replace(values=layers[-1].values.clone())
    hidden, cache.layers = step(*given), layers
    return hidden


GRAPH_FAULTS = {
    "stale tokens": stale(0),
    "stale lengths": stale(1),
    "stale positions": stale(2),
    "stale slots": stale(3),
    "a stale result": lambda step, captured, given: (step(*given), step(*captured))[1],
    "the last layer writes to an old cache": writing_to_an_old_cache,
}


@each(GRAPH_FAULTS, quick=2)
def test_a_broken_graph_is_refused(tiny, plain_kernel, monkeypatch, fault):
    captured = []

    def run(graphs, step, *inputs):
        captured.append(inputs)
        return fault(step, captured[0], inputs)

    monkeypatch.setattr(Graphs, "run", run)
    runner = make_runner(tiny, [KERNEL, GRAPHS], **LOOSEST)
    assert_refused(runner)
    assert runner.forward.graphs is None


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS, ids=name_of)
def test_sound_graphs_pass(tiny_flash, plain_kernel, precision):
    assert_passed(make_runner(tiny_flash, [KERNEL, GRAPHS], **precision), KERNEL, GRAPHS)


SAMPLING_FAULTS = {
    "no temperature": ("row), temperature)", "row), 1.0)"),
    "the peak not taken off": ("score - tl.load(peaks + row)", "score"),
    "one key for all rows": ("keys + row * key_stride", "keys"),
    "the keys' stride ignored": ("row * key_stride", "row"),
    "the rows' stride ignored": ("row * row_stride", "row * width"),
    "a signed shift": ("(x >> 30)", "(x.to(tl.int64) >> 30).to(tl.uint64)"),
    "the same noise in every block": ("ids.to(tl.uint64)", "(ids % BLOCK).to(tl.uint64)"),
    "the last id dropped": ("where(ids < width,", "where(ids < width - 1,"),
    "one id too many": ("ids < width", "ids <= width"),
    "ids counted from the block": ("largest, ids, width", "largest, ids % BLOCK, width"),
    "an overflow passed over": ('noisy, float("inf")', 'noisy, float("-inf")'),
}


@each(SAMPLING_FAULTS, quick=2)
def test_a_broken_sampling_kernel_is_refused(monkeypatch, fault):
    plant(monkeypatch, sampling_kernel, "_best_of_block", *fault)
    monkeypatch.setattr("emu_gen.engine.sampling.BLOCK", 256)  # The demo has few codes.
    monkeypatch.setattr(sampling_kernel, "BLOCK", 256)
    with interpreted():
        runner = make_runner(DEMO, [SAMPLING])
    assert_refused(runner)
    assert fast_paths.sampling_kernels(runner.checks) == fast_paths.PLAIN


@pytest.mark.slow
def test_the_sound_sampling_kernel_passes(small):
    with interpreted():
        runner = make_runner(small, [SAMPLING])
    assert_passed(runner, SAMPLING)
    assert fast_paths.sampling_kernels(runner.checks) != fast_paths.PLAIN


CPU_FAULTS = {
    "only the last block": ("attention", "weigh", "(old - new).exp()", "(old - new).exp() * 0"),
    "one key too many": ("attention", "emit", "(own + 1).max", "(own + 2).max"),
    "a diagonal is causal": ("attention", "emit", "+ 1).max(visible)", "+ 1).max(first + 1)"),
    "a wavefront is causal": ("attention", "emit", "loop(0, by_position)", "loop(0, 0)"),
    "a wavefront hides the token itself": (
        "attention",
        "hide_later",
        "(position < theirs)",
        "(position < theirs + 1)",
    ),
    "another sequence's positions": ("attention", "emit", "later(start + first,", "later(first,"),
    "no softmax scale": ("attention", "score", " * self.size**-0.5", ""),
    "no value scale": ("attention", "weigh", "self.value_scales", "None"),
    "no write to the cache": ("layer", "_split_heads", "(cache[part] + place * size).store", ""),
    "a scale not written": ("layer", "_split_heads", "(cache[2 + part] + place).store", ""),
    "the update not added": ("layer", "_add_norm", " + (update + at).load(_CHUNK)", ""),
    "the last row lost": ("layer", "_swiglu", "share(rows)", "share(rows - 1)"),
    "a sigmoid for SiLU": ("layer", "_swiglu", "gate / (", "gate / gate / ("),
    "top-k off by one": ("top_k", "top_k", "gather(1, ids), ids", "gather(1, ids), ids ^ 1"),
    "top-k blind to the end": ("top_k", "_select", "loop(0, width,", "loop(0, width - _CHUNK,"),
}
needs_cpu_kernels = pytest.mark.skipif(not instruction_set(), reason="needs x86 with AVX2")


@needs_cpu_kernels
@each(CPU_FAULTS, quick=2)
def test_a_broken_cpu_kernel_is_refused(tiny, monkeypatch, fault):
    owner = importlib.import_module(f"emu_gen.model.cpu.{fault[0]}")
    if fault[0] == "attention":  # Its kernel is emitted by a class, and has to be compiled again.
        monkeypatch.setattr(owner._attend, "_variants", {})
        owner = owner._Attention
    plant(monkeypatch, owner, *fault[1:])
    runner = make_runner(tiny, [CPU_KERNELS], quantize="int4", kv_cache="int8")
    assert_refused(runner)
    assert not runner.forward.cpu_kernels


@needs_cpu_kernels
@pytest.mark.parametrize("precision", PRECISIONS[2:6], ids=name_of)
def test_sound_cpu_kernels_pass(precision):
    assert_passed(make_runner(DEMO, [CPU_KERNELS], **precision), CPU_KERNELS)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [p for p in PRECISIONS if not p["quantize"]], ids=name_of)
def test_on_a_gpu_the_kernels_and_graphs_pass(precision):
    paths = KERNEL, SAMPLING, GRAPHS
    assert_passed(make_runner(DEMO, paths, device=torch.device("cuda", 0), **precision), *paths)
