"""Saving a model as one folder that loads on its own: fused, quantised, with vocabulary and VQ."""

import json
import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from emu_gen.checkpoint import convert_target, layout, merging, vq
from emu_gen.checkpoint.headers import CONVERTED_INDEX
from emu_gen.checkpoint.identify import CONVERTED_TYPE, FORMAT_VERSION
from emu_gen.checkpoint.preflight import Checkpoint
from emu_gen.checkpoint.reader import read_fused, read_tensor
from emu_gen.checkpoint.settings import FORMAT_VERSION as SETTINGS_VERSION
from emu_gen.checkpoint.settings import SETTINGS_FILE
from emu_gen.checkpoint.source import CheckpointProblems, ModelSource
from emu_gen.defaults import overlay
from emu_gen.errors import EmuError, OptionError
from emu_gen.io.files import writing
from emu_gen.io.progress import ProgressBar
from emu_gen.model.linear import quantize
from emu_gen.model.lowbit.formats import Parts, relative_error
from emu_gen.stream.tokenizer import VOCABULARY_FILE
from vq_decoder.config import CONFIG_FILES

Tensors = Iterator[tuple[str, Tensor]]

SMALLEST_SHARD = 64 * 2**20
_NOTICES = ("LICENSE", "NOTICE")
_NAMES_OF_CLASSES = ("architectures", "auto_map")
_SLACK = 2**20  # headers, configs and the index


@dataclass(frozen=True)
class Conversion:
    scheme: str | None
    source_bytes: int  # of the transformer's weights
    weight_bytes: int
    folder_bytes: int
    shards: int
    errors: dict[str, float]  # by matrix: the norm of its error over its own


def convert(
    checkpoint: Checkpoint,
    target: Path,
    scheme: str | None,
    device: torch.device,
    calibrate: Callable[[], Iterator[Parts]] | None = None,
) -> Conversion:
    """`device` does the arithmetic, and has no effect on what is written.

    A folder that is already quantised is copied, and refused if `scheme` is another one.
    `calibrate` gives the layers' matrices in place of plain quantising. It takes long, so it is
    called only once the target has passed every check.
    """
    if checkpoint.scheme and checkpoint.adapters:
        raise OptionError(
            "lora",
            f"{checkpoint.source.where()} is already quantised, so no adapter can be merged into "
            "it. Convert the released weights with the adapter.",
        )
    scheme = scheme or checkpoint.scheme
    convert_target.check_empty(target)
    sources = [checkpoint.source, checkpoint.vq_source, *(a.source for a in checkpoint.adapters)]
    convert_target.check_apart(target, [checkpoint.vocabulary_file, *(s.folder for s in sources)])
    sizes = tensor_bytes(checkpoint, scheme)
    shard_of = plan_shards(sizes)
    errors: dict[str, float] = {}
    with convert_target.filling(target, _config(checkpoint, scheme)) as made:
        needed = sum(sizes.values()) + _other_bytes(checkpoint)
        cache = checkpoint.download_folder()
        convert_target.check_space(target, needed, checkpoint.download_bytes(), cache)
        if scheme and scheme == checkpoint.scheme:
            folder = checkpoint.fetch()
            tensors: Tensors = ((n, read_tensor(folder, checkpoint.entries[n])) for n in sizes)
        else:
            fused = read_fused(checkpoint, merging.merge_hook(checkpoint.adapters))
            tensors = _converted(fused, scheme, device, errors, calibrate() if calibrate else None)
        with writing(target):
            copy_other_files(checkpoint, made)
            written = _write_shards(tensors, shard_of, sum(sizes.values()), made)
            (made / CONVERTED_INDEX).write_bytes(
                _json({"metadata": {"total_size": written}, "weight_map": shard_of})
            )
            for shard in set(shard_of.values()):  # safetensors lets only their owner read them
                shutil.copymode(made / CONVERTED_INDEX, made / shard)
    return Conversion(
        scheme=scheme,
        source_bytes=sum(entry.nbytes for entry in checkpoint.entries.values()),
        weight_bytes=written,
        folder_bytes=sum(path.stat().st_size for path in target.rglob("*") if path.is_file()),
        shards=len(set(shard_of.values())),
        errors=errors,
    )


def _config(checkpoint: Checkpoint, scheme: str | None) -> bytes:
    """The source's, less what would make another loader take the folder for one of its own."""
    config = {k: v for k, v in checkpoint.raw_config.items() if k not in _NAMES_OF_CLASSES}
    ours = {"format_version": FORMAT_VERSION, "quantize": scheme, "family": checkpoint.family.name}
    return _json(config | {"model_type": CONVERTED_TYPE, "emu_gen": ours})


def tensor_bytes(checkpoint: Checkpoint, scheme: str | None) -> dict[str, int]:
    """In the order of writing. What is not quantised keeps the precision of the source."""
    matrices = (entry for entry in checkpoint.entries.values() if len(entry.shape) == 2)
    kept = max(entry.dtype.itemsize for entry in matrices)
    return {
        name: math.prod(shape) * (kept if dtype is None else dtype.itemsize)
        for name, (shape, dtype) in layout.converted_tensors(checkpoint.config, scheme).items()
    }


def plan_shards(sizes: dict[str, int]) -> dict[str, str]:
    """Each tensor's file. A shard waits in memory, so none is larger than the largest tensor."""
    limit = max(SMALLEST_SHARD, *sizes.values())
    numbers, count, used = {}, 1, 0
    for name, size in sizes.items():
        if used + size > limit:
            count, used = count + 1, 0
        numbers[name], used = count, used + size
    return {name: f"model-{n:05d}-of-{count:05d}.safetensors" for name, n in numbers.items()}


def _converted(
    fused: Tensors,
    scheme: str | None,
    device: torch.device,
    errors: dict[str, float],
    calibrated: Iterator[Parts] | None,
) -> Tensors:
    for name, tensor in fused:
        linear = layout.linear_name(name, tuple(tensor.shape))
        if scheme is None or linear is None:
            yield name, tensor
        else:
            if calibrated is None or layout.is_head(linear):
                parts = quantize(tensor, scheme, head=layout.is_head(linear), device=device)
                errors[linear] = relative_error(tensor, parts)
            else:  # Calibrating trades a larger error in the weights for a smaller one in outputs.
                parts = dict(next(calibrated))
            for part in list(parts):
                yield f"{linear}.{part}", parts.pop(part).cpu()
        del tensor  # before the next one is read


def _write_shards(tensors: Tensors, shard_of: dict[str, str], total: int, folder: Path) -> int:
    last = {shard: name for name, shard in shard_of.items()}
    held: dict[str, Tensor] = {}
    written = 0
    with ProgressBar(
        desc="Converting", total=total, unit="B", unit_scale=True, leave=False
    ) as progress:
        for name, tensor in tensors:
            held[name] = tensor
            written += tensor.nbytes
            progress.update(tensor.nbytes)
            if name == last[shard := shard_of[name]]:
                try:
                    save_file(held, folder / shard, metadata={"format": "pt"})
                except SafetensorError as error:
                    raise EmuError(f"cannot write {shard}: {error}") from error
                held.clear()
            del tensor
    return written


def _carried(source: ModelSource) -> list[str]:
    return [f for f in source.files if f == SETTINGS_FILE or f.upper().startswith(_NOTICES)]


def _other_bytes(checkpoint: Checkpoint) -> int:
    codec = checkpoint.vq_source
    vocabulary = checkpoint.vocabulary_file.stat().st_size
    return sum(map(codec.size, vq.weight_files(codec))) + vocabulary + _SLACK


def copy_other_files(checkpoint: Checkpoint, folder: Path) -> None:
    """All that a model's folder holds beside its weights and its config."""
    (folder / "vq").mkdir(exist_ok=True)
    for name, path in _other_files(checkpoint).items():
        shutil.copyfile(path, folder / name)
    source, stored = checkpoint.source, {"format_version": SETTINGS_VERSION}
    stored |= source.read_json(SETTINGS_FILE) if SETTINGS_FILE in source.files else {}
    own: dict[str, Any] = {**stored}  # Adapters may have added words, and a lag.
    if words := list(checkpoint.settings.words):
        own["words"] = words
    for lag in {adapter.lag for adapter in checkpoint.adapters if adapter.lag}:
        own["defaults"] = overlay(own.get("defaults", {}), {"lag": lag})
    if own != stored:
        (folder / SETTINGS_FILE).write_bytes(_json(own))


def _other_files(checkpoint: Checkpoint) -> dict[str, Path]:
    """By their names in the new folder."""
    model, codec = checkpoint.source, checkpoint.vq_source
    codec_folder = checkpoint.fetch_vq()
    # A pickle has no header, so one from the hub can be checked only now.
    if problems := vq.find_problems(codec, checkpoint.vq_config):
        raise CheckpointProblems(*problems)
    configs = [name for name in CONFIG_FILES if (codec_folder / name).is_file()]
    return {
        VOCABULARY_FILE: checkpoint.vocabulary_file,
        **{name: model.fetch([name]) / name for name in _carried(model)},
        **{f"vq/{name}": codec_folder / name for name in (*configs, *vq.weight_files(codec))},
    }


def _json(value: object) -> bytes:
    return f"{json.dumps(value, indent=2)}\n".encode()
