"""Identifies a batch folder's model and adapters, without loading them or asking the hub."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

from emu_gen.checkpoint.adapter_config import adapter_folder, read_digest
from emu_gen.checkpoint.source import ModelSource
from emu_gen.errors import CheckpointError, InputError
from emu_gen.families.catalog import IMAGE_MODEL, known_model
from emu_gen.io import values
from emu_gen.media.settings import PRECISION_OPTIONS
from emu_gen.options import Lora, ModelOptions

_SAMPLE = 64 * 1024
# These may differ between the runs of one batch, as after running out of memory.
MAY_CHANGE = (*PRECISION_OPTIONS, "vq")


def describe(options: ModelOptions) -> dict[str, Any]:
    """Holds no local path, because the same folder may be mounted elsewhere next time."""
    name, folder = _locate(options.model or IMAGE_MODEL)
    described: dict[str, Any] = {"name": name, "weights": folder and _sample_weights(folder)}
    described["vq"] = options.vq and Path(options.vq).name
    if options.revision not in (None, "main") and "/" in name:
        described["revision"] = options.revision
    if options.lora:
        described["lora"] = [describe_adapter(one) for one in options.lora]
    return described | {key: getattr(options, key) for key in PRECISION_OPTIONS}


def difference(stored: dict[str, Any], ours: dict[str, Any]) -> str | None:
    """Says why the two cannot share a folder, as the rest of a sentence about that folder."""
    if not _is_same(stored, ours, "weights", "revision"):
        theirs, other = (" at ".join(_parts(one, "name", "revision")) for one in (stored, ours))
        other = "other weights of that name" if other == theirs else other
        flags = "--model and --revision" if "revision" in stored | ours else "--model"
        return f"the model {theirs}, and this run would use {other}. Give the same {flags}"
    before, now = stored.get("lora", []), ours.get("lora", [])
    if len(before) != len(now) or not all(
        _is_same(one, other, "digest") and one["scale"] == other["scale"]
        for one, other in zip(before, now, strict=True)
    ):
        theirs, other = (name_adapters(one) or "none" for one in (stored, ours))
        return f"other adapters: {theirs}. This run would use {other}. Give the same --lora"
    return None


def check_loaded(stored: dict[str, Any], options: ModelOptions, digests: list[str]) -> None:
    """Raises if what has just been loaded is not what the folder records, as when a training run
    has saved over an adapter since the batch began. `digests` are the loaded adapters'."""
    now = describe(options)
    pairs = zip(now.get("lora", []), digests, strict=True)
    loaded = now | {"lora": [one | {"digest": digest} for one, digest in pairs]}
    if difference(stored, now) or difference(stored, loaded):
        raise InputError(
            "the files of --model or --lora have changed since this run began. Give a copy that "
            "nothing writes to."
        )


def name_adapters(model: dict[str, Any]) -> str:
    return ", ".join(
        f"{one['name']}:{one['scale']}" + (f" ({one['digest']})" if one["digest"] else "")
        for one in model.get("lora", [])
    )


def _parts(record: dict[str, Any], *keys: str) -> list[str]:
    return [str(record[key]) for key in keys if record.get(key)]


def _is_same(one: dict[str, Any], other: dict[str, Any], digest: str, *others: str) -> bool:
    """Compares digests where it can, since two training runs may both have a `checkpoint-500`."""
    keys = (digest,) if one[digest] and other[digest] else ("name", *others)
    return _parts(one, *keys) == _parts(other, *keys)


def _locate(name: str) -> tuple[str, Path | None]:
    """The name to store, and the folder if it is on this machine."""
    folder = values.path(name)
    if name != "demo" and os.path.isdir(folder):  # noqa: PTH112
        return folder.resolve().name, folder
    if name.startswith(("/", "~", ".")) or name.count("/") > 1:  # a folder on a Ray worker
        return folder.name, None
    return known.hub_id if (known := known_model(name)) else name, None


def describe_adapter(adapter: Lora) -> dict[str, Any]:
    """One from the hub has no digest here. The record of each picture has it."""
    name, folder = _locate(adapter_folder(adapter.source))
    digest = None
    with contextlib.suppress(CheckpointError):  # the checkpoint's own checks say what is wrong
        digest = folder and read_digest(ModelSource(folder))
    return {"name": name, "digest": digest, "scale": adapter.scale}


def _sample_weights(folder: Path) -> str | None:
    """Hashes a few blocks of each shard. Reading all 68 GB would take minutes."""
    digest = hashlib.sha256()
    try:
        shards = sorted(folder.glob("*.safetensors"))
        for shard in shards:
            size = shard.stat().st_size
            with shard.open("rb") as file:
                for eighth in range(1, 8):
                    file.seek(size * eighth // 8)
                    digest.update(file.read(_SAMPLE))
    except OSError:  # the checkpoint's own checks say what is wrong
        return None
    return digest.hexdigest()[:16] if shards else None
