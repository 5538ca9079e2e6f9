import pytest
import torch

from emu_gen.checkpoint.adapter_set import NO_ADAPTERS, read_adapter_set
from emu_gen.engine import fast_paths, trials
from emu_gen.engine.cost import PassCost
from emu_gen.engine.fast_paths import COMPILED, GRAPHS, KERNEL
from emu_gen.engine.graphs import USES_BEFORE_CAPTURE, bucket
from emu_gen.engine.methods.wavefront import widest_wave
from emu_gen.engine.work import Feed, Work
from emu_gen.model import attention
from emu_gen.sizes import Grid
from tests.adapters import noise_adapter
from tests.engines import checkpoint_of, finish, make_engine, make_spec, tokens_of
from tests.kernels import interpreted

kernel = pytest.importorskip("emu_gen.model.kernels.attention")
ALL = (KERNEL, COMPILED, GRAPHS)
CUDA = torch.device("cuda", 0)


@pytest.fixture
def plain_kernel(monkeypatch):
    """The interpreter is slow, so most tests read the device's table with plain attention."""

    def attend(tiles, multiprocessors, positions, queries, cache):
        spans = [attention.Span(*tile) for tile in tiles.tolist() if tile[1]]
        result = attention.attend(spans, positions, queries, cache)
        result[spans[-1].row + spans[-1].rows :] = torch.nan  # as padding rows may be
        return result

    monkeypatch.setattr(kernel, "attend", attend)


def passed(engine):
    return {check.name: check.passed for check in engine.runner.checks}


def specs(tiny):
    long = make_spec(tiny, "long " * 150, (2, 7), window=33, seed=4)
    return [make_spec(tiny, window=5), long, make_spec(tiny, "a hare", lag=2)]


def test_buckets():
    assert [bucket(2, 2), bucket(64, 8), bucket(66, 9)] == [(2, 2), (64, 8), (96, 16)]
    assert bucket(513, 65) is None


@pytest.mark.parametrize("quantize", [None, "int8", "int4", "fp8"])
def test_padded_passes_through_static_buffers_give_the_same_ids(tiny, plain_kernel, quantize):
    # Cutting attention into tiles changes its last bit, which rounded inputs can magnify.
    plain = make_engine(tiny, (KERNEL,) if quantize else (), quantize=quantize)
    engine = make_engine(tiny, (KERNEL, GRAPHS), quantize=quantize)
    assert passed(engine) == {KERNEL: True, GRAPHS: True}
    engine.warm_up(500)
    found = [job.answer.tokens for job in finish(engine, *specs(tiny))]
    assert found == [job.answer.tokens for job in finish(plain, *specs(tiny))]
    assert len(engine.runner.forward.graphs) > 1


@pytest.mark.slow
@pytest.mark.parametrize("lag", [1, 2])
def test_warm_up_captures_every_graph_of_a_wavefront(tiny, plain_kernel, lag):
    engine, grid = make_engine(tiny, (KERNEL, GRAPHS)), Grid(20, 36)
    engine.runner.cost = PassCost(read=0, multiply=1)  # so that no window is warmed up
    engine.warm_up(2000, wave=widest_wave(grid, lag))
    graphs, job = engine.runner.forward.graphs, engine.submit(make_spec(tiny, grid=grid, lag=lag))
    while job.usage.passes < 3:  # the text, and the header with the first code
        engine.step()
    graphs._uses.clear()
    finish(engine)
    assert job.done and not graphs._uses


def test_the_base_and_its_adapters_each_keep_their_graphs(tiny, plain_kernel):
    def adapters(rank, seed=0):
        return read_adapter_set(noise_adapter(tiny, rank, seed), checkpoint_of(tiny), None)

    plain, engine = make_engine(tiny), make_engine(tiny, (KERNEL, GRAPHS))
    engine.runner.cost = PassCost(read=0, multiply=1)  # so that no window is warmed up
    engine.warm_up(500, adapters=adapters(4))
    graphs = engine.runner.forward.graphs
    captured = dict(graphs._replays)
    assert {variant for *_, variant in captured} == {None, "adapted"}
    for one in (adapters(4, 1), NO_ADAPTERS, adapters(2), adapters(9)):
        assert captured.items() <= graphs._replays.items()
        spec = make_spec(tiny, grid=(2, 3), adapters=one)
        assert tokens_of(engine, spec) == tokens_of(plain, spec)
    assert not any(graphs._replays.get(key) is one for key, one in captured.items())


def test_graphs_are_dropped_when_the_cache_moves(tiny, plain_kernel):
    runner = make_engine(tiny, (KERNEL, GRAPHS)).runner
    runner.reserve(trials.SLOTS)
    assert len(runner.forward.graphs) == 1
    runner.reserve(trials.SLOTS + 1)
    assert len(runner.forward.graphs) == 0


def test_a_shape_is_captured_only_once_it_recurs(tiny, plain_kernel):
    runner, counts = make_engine(tiny, (KERNEL, GRAPHS)).runner, []
    for _ in range(USES_BEFORE_CAPTURE + 2):
        runner.run([Work([Feed([1] * 40, 1, 0)])])
        counts.append(len(runner.forward.graphs))
    assert counts == [1] * USES_BEFORE_CAPTURE + [2, 2]  # the first is that of the check


@pytest.mark.slow
def test_the_real_kernel_gives_the_same_ids(tiny):
    spec = make_spec(tiny, "a", (2, 2), window=3)
    with interpreted():
        engine = make_engine(tiny)
        engine.runner.forward._multiprocessors = 2
        with torch.inference_mode():
            checks = fast_paths.switch_on(engine.runner.forward, (KERNEL, GRAPHS))
        found = tokens_of(engine, spec)
    assert [check.passed for check in checks] == [True, True]
    assert found == tokens_of(make_engine(tiny), spec)


def test_a_wrong_kernel_says_so_and_steps_aside(tiny, monkeypatch, caplog):
    monkeypatch.setattr(kernel, "attend", lambda tiles, count, queries, cache: queries.flatten(1))
    engine = make_engine(tiny, (KERNEL, GRAPHS))
    assert passed(engine) == {KERNEL: False, GRAPHS: False}
    assert "Not using the attention kernel" in caplog.text
    assert tokens_of(engine, make_spec(tiny)) == tokens_of(make_engine(tiny), make_spec(tiny))


def test_a_graph_that_ignores_its_inputs_is_caught(tiny, plain_kernel, monkeypatch):
    def capture(graphs, step, x, table):
        hidden = step(x, table)
        return lambda: hidden

    monkeypatch.setattr(fast_paths.Graphs, "_capture", capture)
    engine = make_engine(tiny, (KERNEL, GRAPHS))
    assert passed(engine) == {KERNEL: True, GRAPHS: False}
    assert "differs from the plain path" in engine.runner.checks[1].detail
    assert engine.runner.forward.graphs is None


def test_without_a_compiler_it_says_so_once_and_runs_eagerly(tiny, monkeypatch, caplog):
    def broken(graph, inputs):
        raise FileNotFoundError("no compiler in this test")

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: compile(f, backend=broken))
    engine = make_engine(tiny, (COMPILED,))
    assert passed(engine) == {COMPILED: False}
    assert tokens_of(engine, make_spec(tiny)) == tokens_of(make_engine(tiny), make_spec(tiny))
    assert caplog.text.count("no compiler in this test") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "placement",
    [{}, {"dtype": torch.bfloat16, "kv_cache": "int8"}, {"quantize": "int4"}],
    ids=["float32", "bfloat16-int8-cache", "int4"],
)
def test_one_trace_serves_every_layer_size_and_cache(tiny, plain_kernel, monkeypatch, placement):
    traced, compile = [], torch.compile

    def count(graph, inputs):
        traced.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **_: compile(f, backend=count, fullgraph=True))
    engine = make_engine(tiny, ALL, **placement)
    assert passed(engine) == dict.fromkeys(ALL, True)
    engine.warm_up(500)
    finish(engine, *specs(tiny))
    finish(engine, make_spec(tiny, guidance=1.0))  # a pass of one row
    assert len(traced) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [False, True])
def test_a_gpu_in_float32_gives_the_cpu_ids(tiny, offload):
    engine = make_engine(tiny, ALL, device=CUDA, offload=offload)
    assert passed(engine) == dict.fromkeys(ALL, True)
    found = [job.answer.tokens for job in finish(engine, *specs(tiny))]
    assert found == [job.answer.tokens for job in finish(make_engine(tiny), *specs(tiny))]


@pytest.mark.gpu
@pytest.mark.parametrize("kv_cache", [None, "int8"])
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_a_gpu_in_bfloat16_repeats_itself(tiny, quantize, kv_cache):
    options = {"device": CUDA, "dtype": torch.bfloat16, "quantize": quantize, "kv_cache": kv_cache}
    engines = [make_engine(tiny, ALL, **options) for _ in range(2)]
    assert passed(engines[0]) == dict.fromkeys(ALL, True)
    spec = make_spec(tiny, grid=(12, 12), window=None)
    assert tokens_of(engines[0], spec) == tokens_of(engines[1], spec)


@pytest.mark.gpu
def test_a_pass_waits_for_the_gpu_once(tiny):
    engine = make_engine(tiny, ALL, device=CUDA, dtype=torch.bfloat16)
    spec = make_spec(tiny, grid=(8, 8), window=8)
    for _ in range(USES_BEFORE_CAPTURE + 2):  # until every shape is captured
        finish(engine, spec)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as waits:
            [job] = finish(engine, spec)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) <= job.usage.passes + 1
