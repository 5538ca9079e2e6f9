"""Full-size checkpoints of zeros, as sparse files. The 34B model takes 3 MB of disk."""

import json
import math
import struct

from tests.checkpoints import read_data, write_stand_in_vocabulary


def write_sparse_checkpoint(manifest, folder):
    spec = read_data(manifest)
    (folder / "vq").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(spec["model"]["config"]))
    write_stand_in_vocabulary(folder / spec.get("vocabulary", "emu3.tiktoken"), 151_643)
    _write_zeros(folder / "model.safetensors", spec["model"]["tensors"], "BF16", 2)
    (folder / "vq" / "config.yaml").write_text(json.dumps(spec["vq"]["config"]))
    _write_zeros(folder / "vq" / "model.safetensors", spec["vq"]["tensors"], "F32", 4)
    return folder


def _write_zeros(path, shapes, dtype, itemsize):
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
