import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoints import read_data
from tests.vq.networks import LITTLE, random_codes
from vq_decoder import EMU35, Codec, VQError, checkpoint, memory
from vq_decoder.model import random_model

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
both_layouts = pytest.mark.parametrize("name", checkpoint.WEIGHT_FILES)


@pytest.fixture
def tensors():
    return random_model(LITTLE, "cpu").state_dict()


def write(folder, name, tensors):
    (folder / "config.json").write_text(json.dumps(LITTLE.to_dict()))
    (torch.save if name == "model.ckpt" else save_file)(tensors, folder / name)
    return folder / name


def assert_loads(folder, tensors):
    assert checkpoint.find_problems(folder) == []
    torch.testing.assert_close(checkpoint.load(folder).state_dict(), tensors, rtol=0, atol=0)


def assert_refused(folder, cause):
    [problem] = checkpoint.find_problems(folder)
    assert cause in problem
    assert str(folder) in problem
    with pytest.raises(VQError, match=cause):
        Codec.load(folder)


def test_the_full_size_model_consumes_every_listed_tensor_and_no_other():
    listed = read_data("full-size.json")["vq"]["tensors"]
    assert checkpoint.tensor_shapes(EMU35) == {name: tuple(s) for name, s in listed.items()}
    assert memory.weight_bytes(EMU35) == 4 * sum(map(math.prod, listed.values()))


def test_saving_then_loading_is_the_identity_even_after_a_codec_has_rearranged(tmp_path, tensors):
    model = random_model(LITTLE, "cpu")
    pixels = Codec(model).decode(random_codes(2, 3))
    checkpoint.save(model, tmp_path / "vq")
    assert {path.name for path in (tmp_path / "vq").iterdir()} == {
        "config.json",
        "model.safetensors",
    }
    assert_loads(tmp_path / "vq", tensors)
    assert torch.equal(Codec.load(tmp_path / "vq").decode(random_codes(2, 3)), pixels)


@both_layouts
def test_half_precision_files_load_as_float32_with_the_same_fingerprint(tmp_path, name, tensors):
    write(tmp_path, name, {key: tensor.half() for key, tensor in tensors.items()})
    assert_loads(tmp_path, {key: tensor.half().float() for key, tensor in tensors.items()})
    assert Codec.load(tmp_path).fingerprint == Codec.random(LITTLE).fingerprint


def test_another_codebook_has_another_fingerprint():
    model = random_model(LITTLE, "cpu").requires_grad_(False)
    model.quantize.embedding.weight[-1, -1] += 0.01
    assert Codec(model).fingerprint != Codec.random(LITTLE).fingerprint


@pytest.mark.parametrize("zipped", [True, False])
def test_a_training_checkpoint_loads(tmp_path, tensors, zipped):
    stored = {"state_dict": tensors | {"loss.discriminator.weight": torch.ones(2)}, "epoch": 3}
    torch.save(stored, write(tmp_path, "model.ckpt", {}), _use_new_zipfile_serialization=zipped)
    assert_loads(tmp_path, tensors)


@both_layouts
def test_every_wrong_tensor_is_reported_at_once(tmp_path, name, tensors):
    del tensors["decoder.conv_in.bias"]
    write(tmp_path, name, tensors | {"other": torch.ones(1), "quant_conv.bias": torch.ones(5)})
    missing, unexpected, misshapen = checkpoint.find_problems(tmp_path)
    assert "1 missing tensor (decoder.conv_in.bias)" in missing
    assert "1 unexpected tensor (other)" in unexpected
    assert "quant_conv.bias is [5] where the config gives [8]" in misshapen
    with pytest.raises(VQError, match="missing"):
        checkpoint.load(tmp_path)


@both_layouts
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.9999])
def test_a_cut_off_file_is_named(tmp_path, name, tensors, share):
    path = write(tmp_path, name, tensors)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert_refused(tmp_path, f"{name} is cut off")


@both_layouts
def test_a_pointer_or_a_missing_file_is_named(tmp_path, name):
    write(tmp_path, name, {}).write_text(POINTER)
    assert_refused(tmp_path, "Git LFS pointer")
    (tmp_path / name).unlink()
    assert_refused(tmp_path, "has no model.safetensors or model.ckpt")


def test_one_fetched_copy_of_the_weights_is_enough(tmp_path, tensors):
    write(tmp_path, "model.ckpt", tensors)
    (tmp_path / "model.safetensors").write_text(POINTER)
    assert_loads(tmp_path, tensors)


def test_pickled_objects_are_refused(tmp_path, tensors):
    write(tmp_path, "model.ckpt", {"state_dict": tensors, "folder": Path("runs")})
    assert_refused(tmp_path, "could run code")


def test_a_language_model_folder_is_named(tiny):
    assert_refused(tiny, "language model")
