"""Writes the result of a run. Its config comes last, so that an unfinished folder loads nowhere."""

import json
import shutil
from collections.abc import Mapping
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
from emu_gen.io.files import write_whole, writing
from emu_gen.tasks import SINGLE_IMAGE
from emu_gen.training.network import Network, lora_config
from emu_gen.training.processes import Processes, whole

Settings = Mapping[str, Any]  # what the run adds to the result's emu_gen.json


def write(
    network: Network, base: Checkpoint, own: Settings, folder: Path, processes: Processes
) -> None:
    """The network as it is now: an adapter, or a model if all its weights are trained."""
    writer = _write_model if network.spec.rank is None else _write_adapter
    writer(network, base, own, folder, processes)


def _write_adapter(
    network: Network, base: Checkpoint, own: Settings, folder: Path, processes: Processes
) -> None:
    """The files that PEFT's `save_pretrained` writes."""
    tensors = {
        f"base_model.model.{name.replace('.default', '')}": whole(parameter).cpu().contiguous()
        for name, parameter in network.trained().items()
    }

    def write_files() -> None:
        assert network.spec.rank is not None
        config = lora_config(network.spec.rank, base.name).to_dict()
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
