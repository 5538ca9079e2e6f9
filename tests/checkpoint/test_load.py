import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from emu_gen.checkpoint import layout, load, reader
from emu_gen.checkpoint.load import load_codec, load_model
from emu_gen.checkpoint.preflight import inspect
from emu_gen.checkpoint.reader import read_ahead, read_fused
from emu_gen.demo.scenes import Shape, render
from emu_gen.errors import CheckpointError
from emu_gen.model.config import EMU35, ModelConfig
from emu_gen.model.linear import quantize
from emu_gen.model.placement import Placement
from emu_gen.model.transformer import Transformer
from emu_gen.options import ModelOptions
from tests.checkpoint.damage import SECOND, all_tensors, edit_json, refusal, store
from tests.checkpoints import read_data
from vq_decoder import Codec
from vq_decoder.trial import decibels

CPU = Placement(torch.device("cpu"), torch.float32)


def checked(folder):
    return inspect(ModelOptions(model=folder))


def test_the_full_size_model_consumes_every_listed_tensor_and_no_other():
    spec = read_data("full-size.json")["model"]
    config = ModelConfig.from_dict(spec["config"], 131_072)
    assert config == EMU35
    plan, hollow = layout.recipes(config), Transformer(config).state_dict()
    assert {n: r.shape for n, r in plan.items()} == {n: tuple(t.shape) for n, t in hollow.items()}
    assert {n: list(s) for n, (s, _) in layout.released_tensors(config).items()} == spec["tensors"]
    rows = {name: [] for name in spec["tensors"]}
    for recipe in plan.values():
        assert 0 <= recipe.shape[0] - sum(len(piece.rows) for piece in recipe.pieces) < 128
        for piece in recipe.pieces:
            rows[piece.source] += piece.rows
    assert all(rows[name] == list(range(shape[0])) for name, shape in spec["tensors"].items())


def test_fused_tensors_are_the_stored_ones_stacked_and_padded(tiny, monkeypatch):
    monkeypatch.setattr(reader, "BLOCK", 9999)
    stored, fused = all_tensors(tiny), dict(read_fused(checked(tiny)))

    def layer(*names):
        return torch.cat([stored[f"model.layers.2.{name}.weight"] for name in names])

    head = stored["lm_head.weight"]
    expected = {
        "embedding": stored["model.embed_tokens.weight"],
        "text_head.weight": torch.cat([head[:511], head.new_zeros(1, 64)]),
        "code_head.weight": head[511:],
        "layers.2.qkv.weight": layer("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "layers.2.out.weight": layer("self_attn.o_proj"),
        "layers.2.gate_up.weight": layer("mlp.gate_proj", "mlp.up_proj"),
        "layers.2.down.weight": layer("mlp.down_proj"),
        "layers.2.q_norm.weight": layer("self_attn.q_norm"),
        "layers.2.k_norm.weight": layer("self_attn.k_norm"),
        "layers.2.attention_norm.weight": layer("input_layernorm"),
        "layers.2.feed_forward_norm.weight": layer("post_attention_layernorm"),
        "norm.weight": stored["model.norm.weight"],
    }
    torch.testing.assert_close({name: fused[name] for name in expected}, expected, rtol=0, atol=0)


def test_one_file_of_mixed_precision_loads_as_the_shards_do(tiny, folder):
    tensors = all_tensors(folder)
    store(folder, {n: t.float() if "k_proj" in n else t for n, t in tensors.items()})
    single, sharded = (load_model(checked(one), CPU).state_dict() for one in (folder, tiny))
    assert {(t.dtype, t.device.type) for t in single.values()} == {(torch.float32, "cpu")}
    torch.testing.assert_close(single, sharded, rtol=0, atol=0)


def test_with_offload_only_the_embedding_and_the_codec_stay_on_the_host(tiny):
    elsewhere = replace(CPU, device=torch.device("meta"), offload=True)
    with pytest.raises(AssertionError) as caught:  # the check that nothing is left hollow
        load_model(checked(tiny), elsewhere)
    assert "'norm.weight'" in str(caught.value) and "embedding" not in str(caught.value)
    assert load_codec(checked(tiny), elsewhere).device.type == "cpu"


def test_files_that_change_after_the_check(folder):
    checkpoint = checked(folder)
    (folder / SECOND).write_bytes((folder / SECOND).read_bytes()[:-9])
    with pytest.raises(CheckpointError, match=f"{SECOND} is cut off"):
        load_model(checkpoint, CPU)
    (folder / "vq" / "model.ckpt").write_bytes(b"PK")
    with pytest.raises(CheckpointError, match=r"model\.ckpt is cut off"):
        load_codec(checkpoint, CPU)


def test_reading_runs_exactly_one_tensor_ahead():
    started = [threading.Event() for _ in range(5)]
    for key, value in read_ahead(range(5), lambda key: (started[key].set(), key * key)[1]):
        assert value == key * key
        assert all(event.wait(5) for event in started[: key + 2])
        assert not any(event.is_set() for event in started[key + 2 :])
    assert key == 4


def convert_by_hand(folder, scheme):
    """The stored format of version 1, written here so that `convert` cannot change it unseen."""
    tensors = {}
    for name, tensor in read_fused(checked(folder)):
        if scheme and tensor.dim() == 2 and name != "embedding":
            parts = quantize(tensor, scheme, head="_head" in name)
            tensors |= {name.replace("weight", part): value for part, value in parts.items()}
        else:
            tensors[name] = tensor
    store(folder, tensors)
    edit_json(folder / "config.json", emu_gen={"format_version": 1, "quantize": scheme})
    return tensors


@pytest.mark.parametrize("scheme", [None, "fp8", "int8", "int4"])
def test_a_converted_folder_loads_what_quantising_on_the_fly_gives(tiny, folder, scheme):
    convert_by_hand(folder, scheme)
    checkpoint, placement = checked(folder), replace(CPU, quantize=scheme)
    assert (checkpoint.scheme, checkpoint.is_converted) == (scheme, True)
    stored, fresh = (load_model(one, placement).state_dict() for one in (checkpoint, checked(tiny)))
    assert stored.keys() == fresh.keys()
    assert all(torch.equal(stored[name].float(), fresh[name].float()) for name in fresh)


def test_a_converted_folder_is_checked_as_strictly(folder):
    tensors = convert_by_hand(folder, "int4")
    assert 'quantize="int8"' in (message := refusal(folder, quantize="int8"))
    assert "is stored as int4" in message
    with pytest.raises(CheckpointError, match="already quantised"):
        read_fused(checked(folder))
    del tensors["layers.1.down.zero"]
    tensors["code_head.scale"] = tensors["code_head.scale"].float()
    store(folder, tensors)
    message = refusal(folder)
    assert "1 missing tensor: layers.1.down.zero" in message
    assert "code_head.scale is float32" in message


@pytest.mark.parametrize(
    ("scheme", "has_it", "is_used"),
    [("int8", True, True), ("int8", False, False), (None, True, False)],
)
def test_a_cpu_decodes_in_bfloat16_only_beside_a_quantised_model(
    monkeypatch, scheme, has_it, is_used
):
    monkeypatch.setattr(load, "cpu_has_bfloat16", lambda: has_it)
    demo = checked("demo")
    codec, exact = load_codec(demo, replace(CPU, quantize=scheme)), Codec.load(demo.fetch_vq())
    pixels = torch.from_numpy(np.array(render((Shape("red", "circle", 8, 8, 48, 48),), (64, 64))))
    codes = exact.encode(pixels[None])
    assert torch.equal(codec.encode(pixels[None]), codes)
    picture, expected = codec.decode(codes), exact.decode(codes)
    assert decibels(picture, expected, 255) > 40
    assert torch.equal(picture, expected) != is_used
