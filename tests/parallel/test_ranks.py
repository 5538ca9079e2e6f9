"""Two processes on gloo, which stay up and load one model after another."""

import os
import signal
import time
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import psutil
import pytest
import torch

from emu_gen.bench.shapes import random_model
from emu_gen.checkpoint.convert import convert
from emu_gen.checkpoint.load import load_model
from emu_gen.engine.engine import Engine
from emu_gen.engine.fast_paths import COMPILED, GRAPHS, KERNEL
from emu_gen.engine.sampling import Sampling
from emu_gen.engine.work import Draw, Feed, Work
from emu_gen.errors import EmuError, OutOfMemoryError
from emu_gen.parallel.group import Group
from emu_gen.parallel.rank import Rank
from emu_gen.parallel.runner import ParallelRunner
from emu_gen.parallel.traffic import traffic
from emu_gen.stream.grammar import Allowed
from emu_gen.stream.rules import Rules
from tests.engines import CPU, checkpoint_of, finish, make_engine, make_spec
from tests.parallel import steps
from tests.systems import needs_ranks

pytestmark = needs_ranks


@pytest.fixture(scope="module")
def group():
    with closing(Group(replace(CPU, ranks=2))) as group:
        group.join()
        yield group
    patch.stopall()


def engine_on(group, folder, paths=(), prepare=(), **placement):
    group.ask(steps.load, folder, placement)
    if prepare:
        group.ask(*prepare)
    return Engine(ParallelRunner(group, paths), checkpoint_of(folder).vocabulary, 10_000, 8)


def specs(tiny):
    """A rank's head has 256 codes, so a top-k under 128 sends the best, and 400 sends all."""
    return [
        make_spec(tiny, "a fox", (3, 3), window=4, codes=Sampling(100, temperature=4.0)),
        make_spec(tiny, "a fox", (2, 2), seed=3, window=8, codes=Sampling(9, 0.8, 3.0)),
        make_spec(tiny, "a long prompt " * 20, (1, 3), seed=2, guidance=5.0),
        make_spec(tiny, "a hare", (3, 4), lag=1, codes=Sampling(100, temperature=4.0)),
        make_spec(tiny, "why?", rules=Rules(None, False, max_images=0, max_text_tokens=5)),
    ]


def ids(engine, tiny):
    return [job.answer.tokens for job in finish(engine, *specs(tiny))]


@pytest.mark.parametrize("kv_cache", [None, "int8"])
def test_a_batch_samples_the_ids_of_one_process(group, tiny, kv_cache):
    expected = ids(make_engine(tiny, kv_cache=kv_cache), tiny)
    assert ids(engine_on(group, tiny, kv_cache=kv_cache), tiny) == expected


@pytest.mark.slow
def test_compiled_layers_and_padded_passes_give_them_too(group, tiny):
    engine = engine_on(group, tiny, (KERNEL, COMPILED, GRAPHS), [steps.use_plain_kernel])
    assert group.ask(steps.paths_in_use) == [(True, True, True)] * 2
    engine.warm_up(500)
    assert ids(engine, tiny) == ids(make_engine(tiny), tiny)


def test_a_path_that_fails_on_one_rank_is_used_on_none(group, tiny, caplog):
    engine = engine_on(group, tiny, (KERNEL, GRAPHS), [steps.use_plain_kernel, 1])
    assert group.ask(steps.paths_in_use) == [(False, False, False)] * 2
    assert [(c.passed, c.detail[:7]) for c in engine.runner.checks] == [(False, "rank 1:")] * 2
    assert "Not using the attention kernel" in caplog.text
    assert ids(engine, tiny) == ids(make_engine(tiny), tiny)


@pytest.mark.parametrize("scheme", ["int8", "fp8"])
def test_a_row_keeps_the_scale_of_the_whole_row(group, tiny, scheme):
    whole = dict(load_model(checkpoint_of(tiny), replace(CPU, quantize=scheme)).named_buffers())
    group.ask(steps.load, tiny, {"quantize": scheme})
    ranks = group.ask(steps.tensors)
    for name in ("layers.0.out", "layers.2.down"):
        assert all(
            torch.equal(own[f"{name}.scale"], whole[f"{name}.scale"].float()) for own in ranks
        )
        joined = torch.cat([own[f"{name}.weight"].float() for own in ranks], dim=1)
        assert torch.equal(joined, whole[f"{name}.weight"].float())


@pytest.mark.parametrize(
    ("scheme", "converted", "limit"),
    [("int8", False, 0.02), ("fp8", True, 0.15), ("int4", False, 0.4)],
)
def test_quantised_ranks_stay_near_one_process(group, tiny, tmp_path, scheme, converted, limit):
    """Near and not equal: the activations are rounded by slice, and int4 made while loading is
    fitted to the slice."""
    folder, feeds = tiny, [Feed(list(range(20)), 1, 0)]
    if converted:
        convert(checkpoint_of(tiny), folder := tmp_path / "converted", scheme, CPU.device)
    alone, runner = (
        make_engine(folder, quantize=scheme).runner,
        engine_on(group, folder, quantize=scheme).runner,
    )
    alone.reserve(30), runner.reserve(30)
    with torch.inference_mode():
        expected = alone.forward(feeds)
    first, second = group.ask(steps.hidden_states, feeds)
    assert torch.equal(first, second)
    assert (first - expected).norm() / expected.norm() < limit


def test_ranks_round_the_difference_between_the_branches(group, tiny):
    exact = make_engine(tiny).runner
    exact.reserve(60), engine_on(group, tiny, quantize="int8").runner.reserve(60)
    feeds = [Feed([*range(10), 99, *range(11, 25)], 1, 0), Feed(list(range(25)), 30, 0)]
    with torch.inference_mode():
        expected = exact.forward(feeds)

    def error(paired):
        states, _ = group.ask(steps.hidden_states, [feeds[0]._replace(paired=paired), feeds[1]])
        errors = states - expected
        return (errors[11:25] - errors[36:]).norm()

    assert error(range(11, 25)) < 0.7 * error(())


def test_slices_of_converted_int4_are_the_same_weights(group, tiny, tmp_path):
    """With the plain product, which rounds no activation."""
    feeds = [Feed(list(range(20)), 1, 0)]
    convert(checkpoint_of(tiny), folder := tmp_path / "converted", "int4", CPU.device)
    with steps.plain_products():
        alone = make_engine(folder, quantize="int4").runner
    group.ask(steps.load_with_plain_products, folder, {"quantize": "int4"})
    alone.reserve(30), ParallelRunner(group, ()).reserve(30)
    with torch.inference_mode():
        expected = alone.forward(feeds)
    first, _ = group.ask(steps.hidden_states, feeds)
    assert (first - expected).norm() / expected.norm() < 1e-4


@pytest.mark.parametrize("top_k", [20, 400])
def test_the_documented_traffic_is_what_a_pass_sends(group, tiny, top_k):
    runner = engine_on(group, tiny).runner
    codes = Allowed(range(runner.config.first_code, runner.config.vocab_size))
    draw = Draw([(n,) for n in range(-5, 0)], range(5), codes, Sampling(top_k), 2.0)
    runner.reserve(20)
    group.ask(steps.start_counting)
    runner.run([Work([Feed([1] * 5, 1, 0), Feed([2] * 5, 10, 0)], draw)])
    counted = group.ask(steps.counted)[1]
    sums = [size for name, size in counted if name == "all_reduce"]
    [scores] = [size for name, size in counted if name == "gather"]
    assert (len(sums), sum(sums), scores) == traffic(runner.config, 4, 10, 5, top_k)
    assert (len(sums), scores) == (2 * 3 + 1, 5 * 4 * {20: 40, 400: 256}[top_k])


def test_any_transformer_of_the_right_shape_can_be_a_shard(group, tiny):
    config = checkpoint_of(tiny).config
    group.ask(Rank.make, config, random_model, ())
    engine = Engine(ParallelRunner(group, ()), checkpoint_of(tiny).vocabulary, 10_000, 8)
    assert len(finish(engine, make_spec(tiny, grid=(1, 2)))[0].answer.tokens) > 2
    widths = [own["embedding"].shape[1] for own in group.ask(steps.tensors)]
    assert widths == [config.width // 2] * 2


def test_a_cache_that_one_rank_cannot_grow_fails_one_job(group, tiny):
    engine = engine_on(group, tiny, (KERNEL, GRAPHS), [steps.use_plain_kernel])
    engine.runner.resize(512)  # The trials leave a cache that would never have to grow.
    group.ask(steps.limit_cache, 1, 600)
    fits = engine.submit(make_spec(tiny, grid=(2, 2)))
    too_long = engine.submit(make_spec(tiny, "long " * 100, (2, 2)))
    while engine.busy:
        engine.step()
    assert isinstance(too_long.error, OutOfMemoryError)
    assert fits.answer.tokens == finish(make_engine(tiny), fits.spec)[0].answer.tokens
    # Rank 0's cache is larger by now. Both must still capture their graphs anew together.
    engine.runner.reserve(590)
    assert group.ask(steps.graph_count) == [0, 0]


def test_ctrl_c_waits_for_the_pass_and_the_ranks_go_on(group, tiny):
    engine = engine_on(group, tiny)
    layer = group.rank.shard.layers[1]
    hook = layer.qkv.register_forward_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        finish(engine, job := make_spec(tiny, grid=(2, 2)))
    hook.remove()
    [resumed] = engine.scheduler.running
    finish(engine)
    assert resumed.answer.tokens == finish(make_engine(tiny), job)[0].answer.tokens


def test_idle_ranks_sleep_and_listen_on_loopback_only(group):
    ranks = [psutil.Process(pid) for pid in group.ask(steps.process_id)]
    listening = [c for one in ranks for c in one.net_connections() if c.status == "LISTEN"]
    assert listening and {c.laddr.ip for c in listening} <= {"127.0.0.1", "::1"}
    assert "GLOO_SOCKET_IFNAME" not in os.environ
    before = sum(ranks[1].cpu_times()[:2])
    time.sleep(0.5)
    assert sum(ranks[1].cpu_times()[:2]) - before < 0.05


def test_a_process_has_one_group_at_a_time(group):
    with pytest.raises(EmuError, match="Close that one first"):
        Group(replace(CPU, ranks=2))
    assert len(group.ask(steps.process_id)) == 2


def test_memory_that_runs_out_within_a_pass_ends_every_rank(group, tiny):
    """Last, since it spends the group."""
    engine = engine_on(group, tiny)
    follower = psutil.Process(group.ask(steps.process_id)[1])
    group.advice = lambda: "Try less."
    group.ask(steps.run_out_of_memory_in_a_pass, 1)
    engine.submit(make_spec(tiny))
    for _ in range(2):
        with pytest.raises(OutOfMemoryError, match=r"^rank 1 on .* ran out of memory. Try less.$"):
            engine.step()
    follower.wait(5)
