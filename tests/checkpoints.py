"""Checkpoints in the released layout, whose weights are given by a formula."""

import base64
import hashlib
import json
import math
import os
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

DATA = Path(__file__).parent / "data"
_BESIDE_THE_CLONE = Path(__file__).parents[2] / "shared" / "data" / "emu3.tiktoken"
REAL_VOCABULARY = Path(os.environ.get("EMU_GEN_TEST_VOCABULARY", _BESIDE_THE_CLONE))


def read_data(name):
    return json.loads((DATA / name).read_text(encoding="utf-8"))


def weight(salt, name, shape):
    raw = hashlib.shake_256(f"{salt}/{name}".encode()).digest(2 * math.prod(shape))
    values = np.frombuffer(raw, dtype="<u2").astype(np.float32) / 32768 - 1
    noise = torch.from_numpy(values).reshape(shape)
    if name.endswith(".bias"):
        return 0.1 * noise
    if len(shape) == 1:
        return 1 + 0.3 * noise
    if "embed" in name:
        return noise
    gain = 2.0 if name.endswith("_head.weight") else 0.7 if name == "decoder.conv_out.weight" else 1
    return noise * gain * math.sqrt(3 / math.prod(shape[1:]))


def write_model(spec, salt, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(spec["config"], indent=2))
    names = list(spec["tensors"])
    weight_map, total = {}, 0
    for number, part in enumerate((names[: len(names) // 2], names[len(names) // 2 :]), 1):
        shard = f"model-{number:05d}-of-00002.safetensors"
        tensors = {name: weight(salt, name, spec["tensors"][name]).bfloat16() for name in part}
        save_file(tensors, folder / shard, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(part, shard)
        total += sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_vq(spec, salt, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(json.dumps(spec["config"], indent=2))  # JSON is YAML
    tensors = {name: weight(salt, name, shape) for name, shape in spec["tensors"].items()}
    torch.save(tensors, folder / "model.ckpt")


def write_stand_in_vocabulary(path, size):
    """Single bytes in the real table's order for ASCII, padded with tokens that no text yields."""
    tokens = [bytes([(byte + 33) % 256]) for byte in range(256)]
    tokens += [b"\xff" + rank.to_bytes(3, "big") for rank in range(256, size)]
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), r) for r, t in enumerate(tokens)))


def write_checkpoint(spec, folder, text_size):
    """One folder that loads on its own: the model, its vocabulary, and the VQ network in `vq/`."""
    write_model(spec["model"], spec["salt"], folder)
    write_vq(spec["vq"], spec["salt"], folder / "vq")
    write_stand_in_vocabulary(folder / spec.get("vocabulary", "emu3.tiktoken"), text_size)
    return folder


def tiny_manifest(text_size=300, codebook_size=512, name="small.json"):
    """A manifest with a short text table and codebook, for tests that make many passes."""
    spec = read_data(name)
    size = text_size + 211 + codebook_size
    config = spec["model"]["config"]
    shape = config.get("backbone_config", config)
    for key in [key for key in shape if key.endswith("_token_id")]:
        shape[key] += text_size - 151_643
    config["vocab_size"] = shape["vocab_size"] = size
    for tensor, shape in spec["model"]["tensors"].items():
        if tensor.endswith(("embed_tokens.weight", "_head.weight")):
            shape[0] = size
    spec["vq"]["config"]["n_embed"] = codebook_size
    spec["vq"]["tensors"]["quantize.embedding.weight"][0] = codebook_size
    return spec
