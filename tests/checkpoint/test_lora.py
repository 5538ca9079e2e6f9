"""`--lora`, against PEFT's own arithmetic."""

import json
import pickle
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from emu_gen import InputError, ModelOptions, Pipeline, Request
from emu_gen.checkpoint import memory
from emu_gen.checkpoint.adapter_set import read_adapter_set
from emu_gen.checkpoint.convert import convert
from emu_gen.checkpoint.load import load_model
from emu_gen.checkpoint.preflight import inspect
from emu_gen.engine.runner import Runner
from emu_gen.engine.work import Feed
from emu_gen.media.metadata import read_settings
from emu_gen.model.lowbit import products, trial
from tests.adapters import PROJECTIONS, save_adapter
from tests.checkpoint.damage import refusal
from tests.cli.commands import refuses, succeeds
from tests.engines import CPU, checkpoint_of, qwen3
from tests.systems import read_tensors

WEIGHTS = "adapter_model.safetensors"
IDS = torch.randint(1023, (24,), generator=torch.Generator().manual_seed(0))
REQUEST = Request("a fox", size="64x48", seed=1, max_text_tokens=2)


@torch.inference_mode()
def logits(model, lora=None, **placement):
    placement = replace(CPU, **placement)
    network = load_model(inspect(ModelOptions(model=model, lora=lora)), placement)
    runner = Runner(network, placement, ())
    runner.reserve(100)
    hidden = runner.forward([Feed(IDS.tolist(), 1, 0)])
    return torch.cat([network.text_logits(hidden), network.code_logits(hidden)], dim=1)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs(IDS[None]).logits[0], atol=1e-4, rtol=0)


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def style(tiny, tmp_path_factory):
    """It changes every kind of matrix, and has other ranks in some layers."""
    folder = tmp_path_factory.mktemp("adapters") / "style"
    targets, ranks = [*PROJECTIONS, "lm_head", "embed_tokens"], {"1.mlp.up_proj": 9}
    save_adapter(tiny, folder, target_modules=targets, rank_pattern=ranks)
    tensors = read_tensors(path := folder / "adapter_model.safetensors")
    save_file({name: one for name, one in tensors.items() if "base_layer" not in name}, path)
    return folder


@pytest.fixture(scope="module")
def int8(tiny, tmp_path_factory):
    convert(checkpoint_of(tiny), folder := tmp_path_factory.mktemp("int8"), "int8", CPU.device)
    return folder


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"use_rslora": True},
        {"rank_pattern": {"v_proj": 2, r"1\.mlp\..*": 7}, "alpha_pattern": {"^model.*o_proj": 1}},
        {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]},
    ],
    ids=["plain", "rslora", "patterns", "some", "embedding-and-head", "modules-to-save"],
)
def test_logits_match_peft(tiny, tmp_path, config):
    theirs = save_adapter(tiny, tmp_path, **config)
    assert_same(ours := logits(tiny, [tmp_path]), theirs)
    assert (ours - qwen3(tiny)(IDS[None]).logits[0]).abs().max() > 0.01


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        (".default", ".style"),
        ("base_model.", "_orig_mod.base_model."),
        ("base_model.model.", "base_model.model._orig_mod."),
        ("base_model.", "module.base_model."),
        ("layers.0.", "layers.0._checkpoint_wrapped_module."),
    ],
)
def test_a_state_dict_with_the_adapters_name_and_wrappers_matches_peft(tiny, tmp_path, old, new):
    targets = ["q_proj", "embed_tokens"]
    theirs = save_adapter(tiny, tmp_path, target_modules=targets, modules_to_save=["lm_head"])
    tensors = {k: v for k, v in theirs.state_dict().items() if "lora_" in k or "lm_head" in k}
    assert any(key.endswith("lora_A.default.weight") for key in tensors)
    save_file({key.replace(old, new): one for key, one in tensors.items()}, tmp_path / WEIGHTS)
    assert_same(logits(tiny, [tmp_path]), theirs)


def test_the_patterns_of_a_compiled_model_still_apply(tiny, tmp_path):
    module = "model.layers.0.mlp.up_proj"
    theirs = save_adapter(tiny, tmp_path, alpha_pattern={module: 40})
    edit_config(tmp_path, alpha_pattern={f"_orig_mod.{module}": 40})
    tensors = read_tensors(tmp_path / WEIGHTS).items()
    renamed = {key.replace("model.model.", "model._orig_mod.model."): one for key, one in tensors}
    save_file(renamed, tmp_path / WEIGHTS)
    assert_same(logits(tiny, [tmp_path]), theirs)


def test_a_file_that_holds_two_adapters_is_refused(tiny, tmp_path):
    theirs = save_adapter(tiny, tmp_path)
    theirs.load_adapter(tmp_path, "second")
    save_file({k: v for k, v in theirs.state_dict().items() if "lora_" in k}, tmp_path / WEIGHTS)
    assert "holds several adapters: default, second." in refusal(tiny, lora=tmp_path)


def test_either_file_of_an_adapter_stands_for_its_folder(tiny, style, tmp_path, monkeypatch):
    def record(lora):
        return inspect(ModelOptions(model=tiny, lora=lora)).adapters[0].record

    monkeypatch.chdir(shutil.copytree(style, tmp_path / "style"))
    for name in (style / WEIGHTS, style / "adapter_config.json", WEIGHTS):
        assert record(f"{name}:0.5") == record(f"{style}:0.5")
    assert torch.equal(logits(tiny, style / WEIGHTS), logits(tiny, style))
    shutil.copy(WEIGHTS, "older.safetensors")
    assert f"older.safetensors is not named {WEIGHTS}" in refusal(tiny, lora="older.safetensors")
    (tmp_path / "style" / "adapter_config.json").unlink()
    assert "has no adapter_config.json" in refusal(tiny, lora=WEIGHTS)


def test_a_folder_with_a_model_and_an_adapter_must_say_which(tiny, folder, style, capsys):
    shutil.copytree(style, folder, dirs_exist_ok=True)
    for others in ([], ["--lora", style]):
        message = refuses(capsys, "generate", "a fox", "--model", folder, *others)
        assert f"add --lora {folder}." in message and f"add --lora {folder}:0" in message
    assert torch.equal(logits(folder, folder / "vq" / ".."), logits(tiny, style))
    assert torch.equal(logits(folder, f"{folder}:0"), logits(tiny))
    for path in folder.glob("model*"):
        path.unlink()
    assert "is an adapter (LoRA), not a whole model" in refusal(folder)


def test_several_adapters_with_scales_match_peft(tiny, tmp_path):
    theirs = save_adapter(tiny, tmp_path / "one")
    save_adapter(tiny, tmp_path / "two", seed=1, r=2, target_modules=["q_proj", "down_proj"])
    theirs.load_adapter(tmp_path / "two", "two")
    theirs.base_model.set_adapter(["default", "two"])
    for module in theirs.modules():
        if hasattr(module, "set_scale"):
            module.set_scale("default", 0.5)
            module.set_scale("two", -2)
    assert_same(logits(tiny, [f"{tmp_path / 'one'}:0.5", (tmp_path / "two", -2)]), theirs)


def test_scale_zero_changes_nothing(tiny, tmp_path):
    save_adapter(tiny, tmp_path, modules_to_save=["lm_head"])
    assert torch.equal(logits(tiny, f"{tmp_path}:0"), logits(tiny))


def test_beside_quantised_matrices_it_adds_no_error(tiny, int8, style, monkeypatch):
    """With the plain product, so that the weights' rounding is the only error."""
    monkeypatch.setattr(trial, "fast_product", lambda *_: products.DEQUANTISING)
    exact, beside = logits(tiny, style), logits(int8, style, quantize="int8")
    rounding = (logits(int8, quantize="int8") - logits(tiny)).norm()
    assert (beside - exact).norm() < 1.5 * rounding < 0.1 * (exact - logits(tiny)).norm()


def test_convert_merges_as_loading_does(tiny, int8, style, tmp_path, capsys):
    lora, merged = f"{style}:0.7", tmp_path / "merged"
    succeeds(capsys, "convert", "--model", tiny, "--lora", lora, "--quantize", "int8", "-o", merged)
    assert torch.equal(logits(merged, quantize="int8"), logits(tiny, lora, quantize="int8"))
    message = refuses(capsys, "convert", "--model", int8, "--lora", lora, "-o", tmp_path / "again")
    assert "already quantised" in message and not (tmp_path / "again").exists()


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["tiny", "int8"])
def test_two_ranks_give_the_tokens_of_one(request, style, stored):
    options = ModelOptions(model=request.getfixturevalue(stored), lora=style, device="cpu")
    # In int8 each rank rounds its own slice of the inputs, and guidance magnifies the difference.
    asked, tokens = replace(REQUEST, guidance=1) if stored == "int8" else REQUEST, []
    for changes in ({}, {"tensor_parallel": 2}, {"lora": None}):
        with Pipeline.load(replace(options, **changes)) as pipeline:
            tokens.append(pipeline.generate(asked).tokens)
    assert tokens[0] == tokens[1] != tokens[2]


def test_a_picture_records_names_and_digests_and_no_path(tiny, style, tmp_path, capsys):
    copy, other = (shutil.copytree(style, tmp_path / name) for name in ("copy:2", "other"))
    edit_config(other, lora_alpha=1)
    flags = ["--lora", f"{style}:0,5", "--lora", copy, "--lora", other, "-o", tmp_path / "a.png"]
    succeeds(capsys, "generate", "a fox", "--model", tiny, "--size", "32x32", *flags)
    names, digests, scales = zip(
        *(one.values() for one in read_settings(tmp_path / "a.png").model["lora"]), strict=True
    )
    assert (names, scales) == (("style", "copy:2", "other"), (0.5, 1, 1))
    assert digests[0] == digests[1] != digests[2]
    assert str(tmp_path).encode() not in (tmp_path / "a.png").read_bytes()


def test_a_replay_asks_for_the_adapters(tmp_path, capsys):
    save_adapter(inspect(ModelOptions(model="demo")).source.folder, lora := tmp_path / "style")
    first, again = tmp_path / "a.png", tmp_path / "b.png"
    succeeds(capsys, "generate", "a red circle", "--model", "demo", "--lora", lora, "-o", first)
    assert "style:1.0 (" in succeeds(capsys, "info", first).out
    assert "Give them with --lora" in refuses(capsys, "generate", "--from", first, "-o", again)
    succeeds(capsys, "generate", "--from", first, "--lora", lora, "-o", again)
    assert read_settings(again) == read_settings(first)


def test_the_memory_estimate_counts_what_runs_beside(int8, style):
    placement, demand = replace(CPU, quantize="int8"), memory.usual_demand("t2i", wide=False)
    estimated, held = [], []
    for options in (ModelOptions(model=int8), ModelOptions(model=int8, lora=style)):
        checkpoint = inspect(options)
        estimated.append(memory.judge(checkpoint, placement, demand, options).need.weights)
        held.append(sum(one.nbytes for one in load_model(checkpoint, placement).buffers()))
    assert estimated[1] - estimated[0] == held[1] - held[0] > 0


@pytest.mark.slow
def test_a_config_file_names_an_adapter_beside_it(tiny, style, tmp_path, capsys):
    shutil.copytree(style, tmp_path / "mine")
    (tmp_path / "a.yaml").write_text(f"model: {tiny}\nlora: mine:0.25\nsize: 32x32\n")
    succeeds(capsys, "generate", "a fox", "--config", tmp_path / "a.yaml", "-o", tmp_path / "a.png")
    assert read_settings(tmp_path / "a.png").model["lora"][0]["scale"] == 0.25


def test_from_the_hub(tiny, style, hub):
    hub.publish("someone/style", style)
    checkpoint = inspect(ModelOptions(model=tiny, lora="someone/style"))
    assert checkpoint.download_bytes() == (style / "adapter_model.safetensors").stat().st_size
    assert torch.equal(logits(tiny, "someone/style"), logits(tiny, style))
    assert checkpoint.adapters[0].record["name"] == "someone/style"
    switched = read_adapter_set("someone/style", checkpoint_of(tiny), ModelOptions())
    assert pickle.loads(pickle.dumps(switched)).records == switched.records  # as ranks get it


@pytest.mark.slow
def test_load_and_unload_as_in_diffusers(tiny, style, tmp_path):
    from emu_gen import EmuPipeline

    def tokens():
        return pipe("a fox", size="64x48", seed=1, max_text_tokens=2).tokens[0]

    pipe = EmuPipeline.from_pretrained(tiny)
    plain = tokens()
    loaded = pipe.pipeline
    pipe.load_lora_weights(style, scale=0.8)
    with pytest.raises(InputError, match="does not exist"):
        pipe.load_lora_weights(tmp_path / "absent")
    assert pipe.pipeline is loaded
    expected = Pipeline.load(ModelOptions(model=tiny, lora=(style, 0.8))).generate(REQUEST).tokens
    assert tokens() == expected != plain
    pipe.load_lora_weights(style, "again", weight_name="adapter_model.safetensors")
    assert tokens() != expected
    pipe.set_adapters(["again"], [0.8])
    assert tokens() == expected
    with pytest.raises(InputError, match="Loaded adapters: default_0, again"):
        pipe.set_adapters("other")
    pipe.disable_lora()
    assert tokens() == plain
    pipe.enable_lora()
    pipe.delete_adapters("default_0")
    assert tokens() == expected and pipe.get_list_adapters() == {"transformer": ["again"]}
    pipe.save_pretrained(tmp_path / "saved")
    assert (logits(tmp_path / "saved") - logits(tiny, (style, 0.8))).abs().max() < 0.1
    pipe.unload_lora_weights()
    assert tokens() == plain and pipe.pipeline is loaded


@pytest.mark.slow
def test_merged_and_fused_adapters_as_in_diffusers(tiny, style, tmp_path, monkeypatch):
    from peft import get_peft_model_state_dict

    from emu_gen import EmuPipeline

    def used():
        [result] = pipe("a fox", size="16x16", max_text_tokens=0).results
        records = result.settings[0].model.get("lora", [])
        return [(one["name"], one["scale"], "switched" in one) for one in records]

    theirs = save_adapter(tiny, other := tmp_path / "other")
    pipe = EmuPipeline.from_pretrained(tiny, lora=style)
    first, given = pipe.pipeline, (theirs.peft_config["default"], get_peft_model_state_dict(theirs))
    pipe.load_lora_weights(given, "new", scale=2)
    assert used() == [("style", 1, False), ("state dict", 2, True)] and pipe.pipeline is first
    with pytest.raises(InputError, match="new is a state dict"):
        pipe.fuse_lora()
    digest = pipe.pipeline.adapters.records[0]["digest"]
    pipe.load_lora_weights(other, "new", hotswap=True)
    assert pipe.pipeline.adapters.records[0]["digest"] == digest
    pipe.set_adapters(["default_0", "new"], [0.5, 1])
    assert used() == [("style", 0.5, True), ("other", 1, True)]
    pipe.to(torch.bfloat16)
    pipe.fuse_lora(lora_scale=0.5, adapter_names=["new"])
    assert used() == [("other", 0.5, False), ("style", 0.5, True)]
    pipe.unfuse_lora()
    assert used() == [("style", 0.5, True), ("other", 1, True)]
    pipe.fuse_lora(adapter_names="new")
    pipe.unload_lora_weights()
    assert used() == [("other", 1, False)] and pipe.get_active_adapters() == []
    monkeypatch.setattr("emu_gen.pipeline.pipeline.added_weights", lambda one, _: 2**50 * bool(one))
    pipe.load_lora_weights(style)  # with no room to switch it
    assert used() == [("other", 1, False), ("style", 1, False)]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"trainable_token_indices": [3]}, "sets trainable_token_indices"),
        ({"a_later_variant": {"on": 1}}, "sets a_later_variant"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"r": 5}, "rank 5"),
        ({"lora_alpha": "big"}, "lora_alpha must be a number"),
        ({"rank_pattern": {"(": 2}}, "no regular expression"),
    ],
)
def test_other_configs_are_refused_by_name(tiny, style, tmp_path, capsys, changes, words):
    edit_config(folder := shutil.copytree(style, tmp_path / "a"), **changes)
    assert words in refuses(capsys, "generate", "a fox", "--model", tiny, "--lora", folder)


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("model.layers.0.mlp.up_proj.lora_B.bias", [8], "cannot be applied: model.layers.0.mlp"),
        ("score.weight", [2, 64], "the model has no score.weight"),
        ("model.norm.weight", [65], "is [65] in the adapter and [64] in the model"),
        ("model.layers.9.mlp.up_proj.lora_A.weight", [4, 64], "only one of lora_A and lora_B"),
    ],
)
def test_other_tensors_are_refused_by_name(tiny, style, tmp_path, capsys, name, shape, words):
    path = shutil.copytree(style, tmp_path / "a") / "adapter_model.safetensors"
    save_file(read_tensors(path) | {name: torch.zeros(shape)}, path)
    assert words in refuses(capsys, "generate", "a fox", "--model", tiny, "--lora", path.parent)


def test_other_mistakes(tiny, int8, style, tmp_path, capsys):
    def refusal(model, lora):
        return refuses(capsys, "generate", "a fox", "--model", model, "--lora", lora)

    save_adapter(tiny, tmp_path, modules_to_save=["lm_head"])
    assert "replaces lm_head.weight" in refusal(int8, tmp_path)
    assert "an adapter for another model" in refusal("demo", style)
    assert "Give it as --model" in refusal(tiny, tiny)
    assert "Give it as --lora" in refusal(style, style)
    assert "the scale must be a number" in refusal(tiny, f"{style}:nan")
    assert f"Did you mean {style}?" in refusal(tiny, f"{style}s:0.5")
    weights = tmp_path / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4])
    assert "cut off" in refusal(tiny, tmp_path)
