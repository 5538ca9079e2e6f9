"""Writes the network as an adapter or as a model, whole or not at all."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save, save_file
from torch import Tensor

from emu_gen.checkpoint import adapter_config, convert, settings
from emu_gen.checkpoint.headers import INDEX
from emu_gen.checkpoint.identify import CONFIG_FILE
from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.errors import EmuError
from emu_gen.io.files import check_writable, rename, write_whole, writing
from emu_gen.tasks import SINGLE_IMAGE
from emu_gen.training.network import Network, lora_config
from emu_gen.training.origin import ORIGIN_FILE, Origin
from emu_gen.training.processes import Processes, whole

Settings = Mapping[str, Any]  # what the run adds to the result's emu_gen.json


def write(
    network: Network,
    base: Checkpoint,
    own: Settings,
    origin: Origin,
    folder: Path,
    processes: Processes,
) -> None:
    """The network as it is now: an adapter, or a model if all its weights are trained."""
    processes.on_first(lambda: _write_json(folder / ORIGIN_FILE, origin.as_json()))
    writer = _write_model if network.spec.rank is None else _write_adapter
    writer(network, base, own, folder, processes)


@contextmanager
def staged(staging: Path, folder: Path, processes: Processes) -> Iterator[Path]:
    """What the block writes into `staging` then replaces the files of those names in `folder`."""
    processes.on_first(lambda: shutil.rmtree(staging, ignore_errors=True))
    try:
        yield staging
        processes.on_first(lambda: _move(staging, folder))
    finally:
        if processes.is_first:
            shutil.rmtree(staging, ignore_errors=True)


def _move(staging: Path, folder: Path) -> None:
    """An adapter's config is the same at every step, so replacing its weights is one rename. A
    model has several shards, so it has no config, and loads nowhere, until all are in place."""
    with writing(folder):
        if not folder.exists():
            rename(staging, folder)
            return
        files = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
        for name in files:  # On Windows a shard that is open would stop the renaming halfway.
            check_writable(folder / name)
        if (staging / CONFIG_FILE).exists():
            (folder / CONFIG_FILE).unlink(missing_ok=True)
        last = {CONFIG_FILE: 1, adapter_config.CONFIG_FILE: 1, ORIGIN_FILE: 2}
        for name in sorted(files, key=lambda name: last.get(str(name), 0)):
            (folder / name).parent.mkdir(exist_ok=True)
            rename(staging / name, folder / name)


def _write_adapter(
    network: Network, base: Checkpoint, own: Settings, folder: Path, processes: Processes
) -> None:
    """The files that PEFT's `save_pretrained` writes."""
    tensors = {
        f"base_model.model.{name.replace('.default', '')}": whole(parameter).cpu().contiguous()
        for name, parameter in network.trained().items()
    }

    def write_files() -> None:
        config = lora_config(network.spec, base.name).to_dict()
        config |= {"inference_mode": True, "target_modules": sorted(config["target_modules"])}
        write_whole(folder / adapter_config.WEIGHTS_FILE, save(tensors, {"format": "pt"}))
        if own:
            stored = {"format_version": settings.FORMAT_VERSION, **own}
            _write_json(folder / settings.SETTINGS_FILE, stored)
        _write_json(folder / adapter_config.CONFIG_FILE, config)

    processes.on_first(write_files)


def _write_model(
    network: Network, base: Checkpoint, own: Settings, folder: Path, processes: Processes
) -> None:
    """The released layout, in the precision that it was trained in, with vocabulary and VQ."""
    parameters, dtype = network.trained(), network.spec.dtype
    sizes = {name: one.numel() * dtype.itemsize for name, one in parameters.items()}
    shard_of = convert.plan_shards(sizes)
    for shard in dict.fromkeys(shard_of.values()):
        names = [name for name in parameters if shard_of[name] == shard]
        tensors = {name: whole(parameters[name].to(dtype)).cpu().contiguous() for name in names}
        processes.on_first(partial(_write_shard, tensors, folder / shard))

    def write_the_rest() -> None:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": shard_of}
        _write_json(folder / INDEX, index)
        with writing(folder):
            convert.copy_other_files(base, folder)
            for shard in set(shard_of.values()):  # safetensors lets only their owner read them
                shutil.copymode(folder / INDEX, folder / shard)
        _write_json(folder / settings.SETTINGS_FILE, {**_base_settings(base), **own})
        stored = {"torch_dtype": str(dtype).removeprefix("torch.")}
        _write_json(folder / CONFIG_FILE, {**base.raw_config, **stored})

    processes.on_first(write_the_rest)


def _base_settings(base: Checkpoint) -> dict[str, Any]:
    """The base's, and its guidance: the new folder's name no longer says which model it was."""
    own: dict[str, Any] = {"format_version": settings.FORMAT_VERSION}
    if settings.SETTINGS_FILE in base.source.files:
        own |= base.source.read_json(settings.SETTINGS_FILE)
    if not base.family.guidance_note:
        tasks = own.setdefault("tasks", {})
        for task in SINGLE_IMAGE:
            tasks[task] = {"guidance": base.defaults(task)["guidance"]} | tasks.get(task, {})
    return own


def _write_shard(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise EmuError(f"cannot write {path}: {error}") from error


def _write_json(path: Path, value: Any) -> None:
    write_whole(path, f"{json.dumps(value, indent=2)}\n".encode())
