import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from emu_gen.checkpoint.headers import read_header
from emu_gen.checkpoint.preflight import inspect
from emu_gen.checkpoint.settings import ModelSettings
from emu_gen.checkpoint.source import ModelSource
from emu_gen.errors import CheckpointError
from emu_gen.options import ModelOptions
from tests.checkpoint.damage import (
    FIRST,
    INDEX,
    POINTER,
    SECOND,
    all_tensors,
    edit_json,
    refusal,
    store,
)
from tests.checkpoints import tiny_manifest, write_stand_in_vocabulary, write_vq
from tests.systems import needs_symlinks, set_home


def test_a_whole_checkpoint_is_described(folder):
    checkpoint = inspect(ModelOptions(model=folder))
    assert checkpoint.name == "tiny model é"
    assert (checkpoint.config.layers, checkpoint.config.first_code) == (3, 511)
    assert (checkpoint.vocabulary.text_size, checkpoint.vq_config.codebook_size) == (300, 512)
    assert (checkpoint.scheme, checkpoint.settings) == (None, ModelSettings())
    assert checkpoint.download_bytes() == 0


def test_the_name_is_never_a_path(folder, monkeypatch):
    monkeypatch.chdir(folder)
    set_home(monkeypatch, folder.parent)
    for spelling in (".", f"~/{folder.name}/", "vq/.."):
        assert inspect(ModelOptions(model=spelling)).name == folder.name
    assert inspect(ModelOptions(model="demo")).name == "demo"


@pytest.mark.parametrize(
    ("spoil", "verdict"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is cut off"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "is cut off"),
        (lambda path: path.write_bytes(b""), "is cut off"),
        (lambda path: path.write_bytes(path.read_bytes() + b"\0"), "is damaged"),
        (lambda path: path.write_bytes(bytes(path.stat().st_size)), "is damaged"),
        (lambda path: path.write_text(POINTER), "is a Git LFS pointer"),
        (lambda path: path.write_text("<!DOCTYPE html><html>"), "is a web page"),
        (lambda path: path.write_bytes(b"GGUF" + bytes(99)), "is a GGUF file"),
        pytest.param(
            lambda path: (path.unlink(), path.symlink_to("gone")),
            "is missing",
            marks=needs_symlinks,
        ),
    ],
)
def test_a_bad_shard_is_named_and_its_tensors_are_not_listed_again(folder, spoil, verdict):
    spoil(folder / SECOND)
    message = refusal(folder)
    assert SECOND in message and verdict in message
    assert FIRST not in message and "\n" not in message


def test_shards_with_one_fault_share_a_line(folder):
    for shard in (FIRST, SECOND):
        (folder / shard).write_text(POINTER)
    assert refusal(folder) == (
        f"{folder}: {FIRST}, {SECOND} are each a Git LFS pointer, not the file. Run `git lfs pull`."
    )


def test_every_problem_is_reported_at_once(folder):
    (folder / SECOND).unlink()
    (folder / "emu3.tiktoken").unlink()
    (folder / "vq" / "model.ckpt").write_text(POINTER)
    (folder / "emu_gen.json").write_text('{"format_version": 2}')
    edit_json(folder / "config.json", hidden_act="gelu", intermediate_size=128)
    head, *lines = refusal(folder).splitlines()
    assert head == "6 problems:"
    for words in ("no vocabulary", "LFS", "newer format", "hidden_act", SECOND, "misshapen"):
        assert sum(words in line for line in lines) == 1, words


def test_missing_extra_misshapen_and_mistyped_tensors(folder):
    tensors = all_tensors(folder)
    tensors["model.layers.0.self_attn.q_proj.bias"] = tensors.pop("model.norm.weight")
    tensors["lm_head.weight"] = tensors["lm_head.weight"][:-1]
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].to(torch.int8)
    store(folder, tensors)
    message = refusal(folder)
    assert "1 missing tensor: model.norm.weight" in message
    assert "1 extra tensor: model.layers.0.self_attn.q_proj.bias" in message
    assert "lm_head.weight is [1022, 64] where the config gives [1023, 64]" in message
    assert "model.embed_tokens.weight is int8" in message


def test_a_shard_copied_over_another(folder):
    shutil.copyfile(folder / FIRST, folder / SECOND)
    message = refusal(folder)
    assert f"{SECOND} repeats" in message and "missing tensors" in message


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        (INDEX, None, f"{INDEX} is missing"),
        (INDEX, '{"weight_map": {"a": 1}}', "has no weight_map"),
        (INDEX, '{"weight_map": {"a": "../other"}}', "../other is missing"),
        ("config.json", None, "has no config.json"),
        ("config.json", '{"vocab_size": 10', "not valid JSON"),
        ("config.json", "[]", "no JSON object"),
        ("config.json", POINTER, "Git LFS pointer"),
        ("emu3.tiktoken", POINTER, "Git LFS pointer"),
        ("vq/config.yaml", None, "no config.json or config.yaml"),
        ("vq/model.ckpt", None, "no model.safetensors or model.ckpt"),
    ],
)
def test_a_bad_small_file(folder, file, content, words):
    (folder / file).unlink()
    if content is not None:
        (folder / file).write_text(content)
    assert words in refusal(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_was_saved_on_windows(folder, encoding):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert inspect(ModelOptions(model=folder)).config.width == 64


def test_a_config_as_transformers_saves_a_fine_tune(folder):
    rope = {"rope_type": "default", "rope_theta": 5e5}
    edit_json(folder / "config.json", model_type="qwen3", rope_theta=..., rope_parameters=rope)
    assert inspect(ModelOptions(model=folder)).config.rope_theta == 5e5


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "rope_scaling is"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e6}}, "rope_parameters is"),
        ({"attention_bias": True}, "attention_bias is True"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings is True"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"head_dim": ...}, "has no head_dim"),
        ({"hidden_size": "64"}, "hidden_size must be a whole number"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be a number"),
        ({"num_key_value_heads": 3}, "must be a multiple"),
        ({"num_hidden_layers": 10**9}, "limit of 1024"),
        ({"model_type": "llama"}, "unrelated model (model_type 'llama')"),
        ({"vocab_size": 184_622}, "the older Emu3"),
        ({"quantization_config": {"load_in_4bit": True}}, "quantised with bitsandbytes"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with awq"),
        ({"emu_gen": {"format_version": 3, "quantize": "int2"}}, "newer format version 3"),
        ({"emu_gen": {"format_version": 1, "quantize": "int2"}}, "'int2' is none of"),
    ],
)
def test_a_config_is_refused_by_name(folder, changes, words):
    edit_json(folder / "config.json", **changes)
    message = refusal(folder)
    assert words in message and "\n" not in message


def test_kinds_that_only_the_tensors_show(folder):
    tensors = all_tensors(folder)
    store(folder, {n: t for n, t in tensors.items() if "q_norm" not in n and "k_norm" not in n})
    assert "the older Emu3" in refusal(folder)
    store(folder, tensors | {"model.layers.0.mlp.up_proj.weight.absmax": torch.ones(3)})
    assert "bitsandbytes" in refusal(folder)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["emu-Q4_K_M.gguf"], "GGUF"),
        (["model_index.json"], "diffusers pipeline"),
        (["adapter_config.json"], "LoRA"),
        (["snapshots/1a2b/config.json"], "Did you mean a folder inside it"),
        ([], "has no config.json"),
    ],
)
def test_folders_of_other_kinds(tmp_path, files, words):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    assert words in refusal(tmp_path)


def test_pickled_weights(folder):
    for path in folder.glob("model*"):
        path.unlink()
    (folder / "pytorch_model.bin").touch()
    assert "pickles (pytorch_model.bin)" in refusal(folder)


def test_the_model_and_the_vq_network_swapped(folder):
    assert "is a VQ network, not the model" in refusal(folder / "vq")
    (folder / "vq" / "config.json").write_text(json.dumps({"ch_mult": [1], "embed_dim": 4}))
    shutil.move(folder / "vq", folder.parent / "vq")
    message = refusal(folder.parent / "vq", vq=folder)
    assert "is a VQ network, not the model" in message and "this is a language model" in message


def test_a_codebook_or_a_vocabulary_of_another_model(folder, tmp_path):
    other = tiny_manifest(codebook_size=256)
    write_vq(other["vq"], "salt", tmp_path / "other")
    message = refusal(folder, vq=tmp_path / "other")
    assert "has 256 codes" in message and "room for 512" in message and "\n" not in message
    write_stand_in_vocabulary(tmp_path / "words", 299)
    message = refusal(folder, tokenizer=tmp_path / "words")
    assert "has 299 text ids, and the model has 300" in message


def test_settings(folder):
    stored = {
        "format_version": 1,
        "defaults": {"area": "128x128", "Top-K": 64, "guidance": None},
        "tasks": {"story": {"max_images": 2}},
        "size_digits": 1,
        "words": ["red"],
        "examples": {"t2i": ["a red circle"]},
    }
    (folder / "emu_gen.json").write_text(json.dumps(stored))
    assert inspect(ModelOptions(model=folder)).settings == ModelSettings(
        {"area": 16384, "top_k": 64},
        {"story": {"max_images": 2}},
        1,
        ("red",),
        {"t2i": ("a red circle",)},
    )
    wrong = {"defaults": {"top_k": 0}, "tasks": {"draw": {}}, "words": "red", "wrds": []}
    edit_json(folder / "emu_gen.json", **wrong)
    message = refusal(folder)
    for words in ("top_k: must be", "not 'draw'", "must be a list", "Did you mean words?"):
        assert words in message
    edit_json(folder / "emu_gen.json", format_version=2)
    assert refusal(folder).endswith("reads up to 1. Upgrade emu-gen.")


@settings(max_examples=60)
@given(st.integers(0, 900), st.binary(min_size=1, max_size=3))
def test_any_header_is_read_or_refused(tiny, tmp_path_factory, place, noise):
    content = (tiny / FIRST).read_bytes()
    path = tmp_path_factory.getbasetemp() / "noisy.safetensors"
    path.write_bytes(content[:place] + noise + content[place + len(noise) :])
    try:
        entries = read_header(ModelSource(path.parent), path.name)
    except CheckpointError:
        return
    assert all(entry.offset + entry.nbytes <= len(content) for entry in entries.values())


def test_a_single_file_beside_shards_is_ambiguous(folder):
    shutil.copy(folder / FIRST, folder / "model.safetensors")
    assert "holds two sets of weights" in refusal(folder)
