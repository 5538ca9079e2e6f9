"""Identifies the model of a batch folder, without loading it or asking the hub."""

import hashlib
import os
from pathlib import Path
from typing import Any

from emu_gen.io import values
from emu_gen.options import ModelOptions

_SAMPLE = 64 * 1024
PRECISION = ("dtype", "quantize", "kv_cache")
MAY_CHANGE = (*PRECISION, "vq")  # between runs of one batch, as after running out of memory


def describe(options: ModelOptions) -> dict[str, Any]:
    """Holds no local path, because the same folder may be mounted elsewhere next time."""
    name, weights = str(options.model), None
    if name != "demo" and os.path.isdir(folder := values.path(name)):  # noqa: PTH112
        name, weights = folder.resolve().name, _sample_weights(options)
    elif name.startswith(("/", "~", ".")) or name.count("/") > 1:  # a folder that is not here
        name = folder.name
    described = {"name": name, "weights": weights, "vq": options.vq and Path(options.vq).name}
    return described | {key: getattr(options, key) for key in PRECISION}


def is_same(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Compares weights where it can, since two training runs may both have a `checkpoint-500`."""
    key = "weights" if one["weights"] and other["weights"] else "name"
    return bool(one[key] == other[key])


def _sample_weights(options: ModelOptions) -> str | None:
    """Hashes a few blocks of each shard. Reading all 68 GB would take minutes."""
    digest = hashlib.sha256()
    try:
        shards = sorted(values.path(str(options.model)).glob("*.safetensors"))
        for shard in shards:
            size = shard.stat().st_size
            with shard.open("rb") as file:
                for eighth in range(1, 8):
                    file.seek(size * eighth // 8)
                    digest.update(file.read(_SAMPLE))
    except OSError:  # the checkpoint's own checks say what is wrong
        return None
    return digest.hexdigest()[:16] if shards else None
