import json
import subprocess
import sys

import pytest
import yaml

from tests.checkpoints import read_data
from vq_decoder import EMU35, VQConfig, VQError, read_config

NESTED = read_data("full-size.json")["vq"]["config"]
FLAT = {**NESTED["ddconfig"], "embed_dim": 256, "codebook_size": 131_072}


def test_both_released_shapes_give_the_full_size_config():
    assert VQConfig.from_dict(NESTED) == VQConfig.from_dict(FLAT) == EMU35
    assert VQConfig.from_dict(EMU35.to_dict()) == EMU35
    assert (EMU35.stride, EMU35.codebook_size) == (16, 131_072)


def test_reading_a_config_loads_no_torch():
    code = "import sys, vq_decoder; vq_decoder.EMU35; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["config.json", "config.yaml"])
def test_files_as_editors_save_them(tmp_path, name, encoding):
    training = "lossconfig:\n  target: ${losses.main}\n"
    text = json.dumps(FLAT, indent=2) if name == "config.json" else yaml.dump(NESTED) + training
    (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    assert read_config(tmp_path) == EMU35


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(read_data("full-size.json")["model"]["config"]), "language model"),
        (json.dumps(FLAT | {"temporal_downsample_factor": 4}), "older Emu3"),
        (json.dumps({"model_type": "vit"}), "not the config of a VQ network"),
        (json.dumps(FLAT | {"ch": 48}), "multiple of 32"),
        (json.dumps(FLAT | {"ch": "256"}), "ch must be a whole number"),
        (json.dumps(FLAT | {"ch_mult": []}), "at least one level"),
        (json.dumps(FLAT | {"ch_mult": 2}), "ch_mult must list"),
        (json.dumps(FLAT | {"double_z": True}), "double_z"),
        (json.dumps(FLAT)[:40], "not valid JSON"),
        ("[]", "no keys"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: value[:24],
)
def test_a_wrong_config_is_named(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(VQError, match=f"config.json: .*{cause}"):
        read_config(tmp_path)


def test_the_yaml_stands_in_for_an_unreadable_json_with_a_note(tmp_path, caplog):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "config.yaml").write_text(yaml.dump(NESTED))
    assert read_config(tmp_path) == EMU35
    assert "reading config.yaml instead" in caplog.text


def test_a_wrong_path_is_named(tmp_path):
    (tmp_path / "model.ckpt").touch()
    for name, cause in [("", "has no config"), ("model.ckpt", "is a file"), ("x", "not exist")]:
        with pytest.raises(VQError, match=cause):
            read_config(tmp_path / name)
