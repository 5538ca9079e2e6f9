"""Switchable adapters, against the same ones merged."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from emu_gen import InputError, ModelOptions, Pipeline, Request, save_picture
from emu_gen.checkpoint import merging, reader
from emu_gen.checkpoint.adapter_set import NO_ADAPTERS, read_adapter_set
from emu_gen.checkpoint.convert import convert
from emu_gen.checkpoint.load import load_model
from emu_gen.checkpoint.preflight import inspect
from emu_gen.checkpoint.switching import added_weights
from emu_gen.engine.engine import Engine
from emu_gen.engine.runner import Runner
from emu_gen.engine.sampling import Sampling
from emu_gen.engine.work import Feed
from emu_gen.errors import DoesNotFitError, EmuError, OutOfMemoryError
from emu_gen.media.metadata import read_settings
from emu_gen.sizes import Grid
from emu_gen.stream.rules import Rules
from tests.adapters import noise_adapter
from tests.cli.commands import refuses, succeeds
from tests.engines import CPU, checkpoint_of, make_runner, make_spec, tokens_of
from tests.systems import read_tensors

REQUEST = Request("a fox", size="64x48", seed=1, max_text_tokens=2, window=4)
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
EVERY_MATRIX = ("_proj", "_head", "embed_tokens", "hv_gate_mlp.0")
WHOLE = ("_head", "embed_tokens", "q_norm", "k_norm", "0.self_attn.k_proj", "hv_gate_corner")


def saved(folder, config, tensors, lag=None):
    folder.mkdir(exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(config), encoding="utf-8")
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    if lag:
        settings = {"format_version": 1, "defaults": {"lag": lag}}
        (folder / "emu_gen.json").write_text(json.dumps(settings), encoding="utf-8")
    return folder


def read(model, given):
    return read_adapter_set(given, checkpoint_of(model), ModelOptions())


def load(model, **options):
    return Pipeline.load(ModelOptions(model=model, device="cpu", **options))


@torch.inference_mode()
def logits(runner):
    runner.reserve(100)
    hidden, model = runner.forward([Feed(list(range(0, 1000, 50)), 1, 0)]), runner.forward.model
    return torch.cat([model.text_logits(hidden), model.code_logits(hidden)], dim=1)


@pytest.fixture(scope="module")
def loaded(tiny):
    with load(tiny) as pipeline:
        yield pipeline, pipeline.generate(REQUEST).tokens


@pytest.fixture
def pipeline(loaded):
    yield loaded[0]
    loaded[0].set_adapters([])
    assert loaded[0].generate(REQUEST).tokens == loaded[1]


@pytest.mark.parametrize("family", ["tiny", pytest.param("tiny_flash", marks=pytest.mark.slow)])
def test_the_ids_are_those_of_merging_and_then_the_bases(request, family, tmp_path, monkeypatch):
    model = request.getfixturevalue(family)
    under = saved(tmp_path / "under", *noise_adapter(model, seed=3))
    wide = saved(tmp_path / "wide", *noise_adapter(model, 9, 1, EVERY_MATRIX))
    narrow = saved(tmp_path / "narrow", *noise_adapter(model, 2, 2, ("k_proj",)))
    whole = saved(tmp_path / "whole", *noise_adapter(model, 2, 4, ("_head",), WHOLE[:-2]))
    sets = [[narrow], [f"{wide}:0.5", (narrow, -1)], [f"{whole}:0.7"], [narrow], []]
    rules, merged = Rules(Grid(4, 5), max_text_tokens=0), {}
    spec = make_spec(model, rules=rules, codes=Sampling(1), window=4)
    for one in sets:
        checkpoint = inspect(ModelOptions(model=model, lora=[under, *one]))
        engine = Engine(Runner(load_model(checkpoint, CPU), CPU, ()), checkpoint.vocabulary, 999, 1)
        merged[str(one)] = tokens_of(engine, spec)
    assert len(set(map(tuple, merged.values()))) == 4
    monkeypatch.delattr(reader, "_fill")
    monkeypatch.delattr(reader, "_columns")
    for one in sets:  # The last engine has only `under` merged.
        adapters = read_adapter_set(one, checkpoint, ModelOptions())
        assert tokens_of(engine, replace(spec, adapters=adapters)) == merged[str(one)]
    undoing = noise_adapter(model, targets=(), replaced=("k_proj",))
    with pytest.raises(InputError, match="would undo part of the merged under"):
        read_adapter_set(undoing, checkpoint, ModelOptions())


@pytest.mark.parametrize(
    "quantize",
    ["int8", *(pytest.param(one, marks=pytest.mark.slow) for one in (None, "int4", "fp8"))],
)
def test_any_precision_takes_any_adapter_and_gives_the_base_back(tiny, tmp_path, quantize):
    placement = replace(CPU, quantize=quantize, kv_cache="int8")
    # Unequal gains, so that folding them has an effect.
    config, tensors = noise_adapter(tiny, targets=(), replaced=("k_norm",))
    gains = saved(tmp_path / "gains", config, {k: one**8 for k, one in tensors.items()})
    convert(
        inspect(ModelOptions(model=tiny, lora=gains)), model := tmp_path / "m", None, CPU.device
    )
    runner = Runner(load_model(checkpoint_of(model), placement), placement, ())
    base = logits(runner)
    for replaced in ((), WHOLE):
        folder = saved(tmp_path / "a", *noise_adapter(tiny, 4, 1, EVERY_MATRIX, replaced))
        both = inspect(ModelOptions(model=model, lora=folder))
        merged = logits(Runner(load_model(both, placement), placement, ()))
        runner.use_adapters(read(model, folder))
        error = (logits(runner) - merged).norm() / (base - merged).norm()
        assert error < {None: 0.05, "int8": 0.1}.get(quantize, 0.5)
        runner.use_adapters(NO_ADAPTERS)
        assert torch.equal(logits(runner), base)


@pytest.mark.slow
def test_beside_a_converted_model_it_is_what_lora_does(tiny, tmp_path):
    convert(checkpoint_of(tiny), model := tmp_path / "int8", "int8", CPU.device)
    folder = saved(tmp_path / "a", *noise_adapter(tiny, targets=("_proj", "_head")))
    with load(model) as pipeline:
        plain = pipeline.generate(REQUEST).tokens
        pipeline.set_adapters(folder)
        expected = load(model, lora=folder).generate(REQUEST).tokens
        assert pipeline.generate(REQUEST).tokens == expected != plain


def test_buffers_stay_until_a_larger_rank_and_are_counted(tiny):
    runner = make_runner(tiny)
    model = runner.forward.model

    def use(rank, targets):
        runner.use_adapters(adapters := read(tiny, noise_adapter(tiny, rank, targets=targets)))
        return adapters, model.layers[1].gate_up.b

    before = sum(one.numel() for one in model.buffers())
    adapters, first = use(8, ("_proj", "_head"))
    assert sum(one.numel() for one in model.buffers()) - before == added_weights(adapters, CPU)
    assert use(8, ("q_proj",))[1] is use(3, ("up_proj",))[1] is first
    assert use(9, ("q_proj",))[1] is not first


def test_the_cache_gives_up_the_memory_of_the_buffers(tiny, pipeline):
    before = pipeline.engine.max_slots
    pipeline.set_adapters(noise_adapter(tiny, 16))
    assert 0 < (lowered := pipeline.engine.max_slots) < before
    pipeline.set_adapters(noise_adapter(tiny, 16, seed=1))
    assert pipeline.engine.max_slots == lowered


def test_a_state_dict_is_copied_and_recorded_as_its_saved_folder_is(tiny, pipeline, tmp_path):
    config, tensors = noise_adapter(tiny)
    folder = saved(tmp_path / "style", config, tensors)
    pipeline.set_adapters([(config, tensors, 0.5)])
    in_memory = pipeline.adapters
    for one in tensors.values():
        one.zero_()
    first = pipeline.generate(REQUEST)
    pipeline.set_adapters(f"{folder}:0.5")
    shutil.rmtree(folder)
    assert {in_memory} == {pipeline.adapters} != {read(tiny, (config, tensors, 0.5))}
    second = pipeline.generate(REQUEST)
    [one], [other] = (result.settings[0].model["lora"] for result in (first, second))
    assert first.tokens == second.tokens
    assert one == other | {"name": "state dict"} and other["name"] == "style"


@pytest.mark.slow
def test_a_replay_switches_what_the_picture_had_switched(tmp_path, capsys):
    demo = checkpoint_of("demo").source.folder
    under, top = saved(tmp_path / "under", *noise_adapter(demo, 1)), noise_adapter(demo, 2, 1)
    with load("demo", lora=f"{under}:0.1", dtype="bfloat16") as pipeline:
        pipeline.set_adapters([(*top, 0.1)])
        first = pipeline.generate(Request("a red circle", size="64x64", max_text_tokens=0))
    save_picture(first.images[0], picture := tmp_path / "a.png", first.settings[0])
    replay = ["generate", "--from", picture, "-o", again := tmp_path / "b.png"]
    assert "A state dict must first be saved" in refuses(capsys, *replay)
    folder = saved(tmp_path / "state dict", *top)
    succeeds(capsys, *replay, "--lora", f"{under}:0.1", "--lora", f"{folder}:0.1")
    assert read_settings(again) == read_settings(picture)


def test_scores_use_them_and_a_distilled_one_implies_its_lag(tiny, pipeline, tmp_path):
    folder = saved(tmp_path / "a", *noise_adapter(tiny), lag=2)
    picture = pipeline.generate(REQUEST).images[0]
    plain, asked = pipeline.score(picture, "a"), replace(REQUEST, window=None)
    pipeline.set_adapters(folder)
    expected = load(tiny, lora=folder).score(picture, "a")
    assert pipeline.score(picture, "a") == pytest.approx(expected, abs=1e-4) != plain
    assert pipeline.plan(asked).request.lag == 2
    assert pipeline.plan(asked, adapters=NO_ADAPTERS).request.lag is None
    with pytest.raises(InputError, match="different lags"):
        pipeline.set_adapters([folder, saved(tmp_path / "b", *noise_adapter(tiny), lag=3)])


def test_a_failed_switch_leaves_the_old_adapters(tiny, pipeline, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    config, tensors = noise_adapter(tiny)
    pipeline.set_adapters([(config, tensors)])
    expected = pipeline.generate(REQUEST).tokens
    diverged = {name: one / 0 for name, one in tensors.items()}
    for given, cause in [
        (["absent"], "absent does not exist"),
        (tensors, r"Give \(config, state_dict\)"),
        ([(None, tensors)], "a LoraConfig or a dict"),
        ([(config, {"a": 1})], "a tensor under each name"),
        ([(config, {})], "holds no tensors"),
        ([(config, diverged)], "NaN or infinite"),
        ([(config, tensors, "big")], "the scale must be a number"),
        ([(config | {"r": 5}, tensors)], "the state dict: the config gives"),
        ([(config, {"q_proj.base_layer.weight": torch.ones(1)})], "the model's own weights"),
    ]:
        with pytest.raises(InputError, match=cause):
            pipeline.set_adapters(given)
    for owner, name, fault, error in [
        (merging, "fill", run_out, OutOfMemoryError),
        (pipeline, "_room", 0, DoesNotFitError),
    ]:
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(owner, name, fault)
            pipeline.set_adapters([noise_adapter(tiny, 20, 1, EVERY_MATRIX, WHOLE)])
        assert pipeline.generate(REQUEST).tokens == expected
    key = pipeline.submit(REQUEST)
    with pytest.raises(EmuError, match="busy"):
        pipeline.set_adapters([])
    pipeline.cancel(key)


def test_a_file_that_is_saved_over_is_read_as_one_version(tiny, tmp_path):
    folder = saved(tmp_path / "a", *noise_adapter(tiny))
    held, unread = (inspect(ModelOptions(model=tiny, lora=folder)).adapters[0] for _ in "ab")
    record, first = held.record, read_tensors(folder / WEIGHTS)
    first = first["base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"].clone()
    saved(folder, *noise_adapter(tiny, rank=5))
    assert torch.equal(held.tensor(held.updates["model.layers.0.mlp.up_proj.weight"].a), first)
    assert held.record == record
    with pytest.raises(InputError, match="was replaced while it was being read"):
        unread.tensor(unread.updates["model.layers.0.mlp.up_proj.weight"].a)


@pytest.mark.slow
def test_two_ranks_switch_as_one_does(tiny_flash):
    model, tokens = tiny_flash, []
    whole = noise_adapter(model, 4, 1, EVERY_MATRIX, WHOLE)
    sets = [read(model, noise_adapter(model, targets=EVERY_MATRIX)), (*whole, 0.5), []]
    for ranks in (1, 2):
        with load(model, tensor_parallel=ranks) as pipeline:
            for one in [*sets, sets[0]]:
                pipeline.set_adapters(one)
                tokens.append(pipeline.generate(REQUEST).tokens)
    assert tokens[:4] == tokens[4:] and len(set(map(tuple, tokens))) == 3
