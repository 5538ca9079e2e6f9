"""Checking, loading and saving a VQ folder, in either released layout."""

import json
import pickle
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from vq_decoder.config import WEIGHT_FILES, VQConfig, VQError, is_lfs_pointer, read_config
from vq_decoder.model import VQModel, hollow_model

# The discriminator, the perceptual loss and averaged copies, which training leaves in a file.
_TRAINING_ONLY = ("loss.", "model_ema.")

Shapes = dict[str, tuple[int, ...]]


def tensor_shapes(config: VQConfig) -> Shapes:
    """The name and shape of every tensor that a network of this config needs."""
    return {name: tuple(tensor.shape) for name, tensor in hollow_model(config).state_dict().items()}


def find_problems(folder: str | Path) -> list[str]:
    """Everything that would stop `folder` from loading, from its config and headers alone."""
    folder = Path(folder).expanduser()
    problems = []
    config = None
    try:
        config = read_config(folder)
    except VQError as error:
        problems.append(str(error))
        if not any((folder / name).exists() for name in WEIGHT_FILES):
            return problems  # Some other kind of folder, which the first message names.
    try:
        path = _weights_file(folder)
        shapes = _read_shapes(path)
    except VQError as error:
        return [*problems, str(error)]
    if config is None:
        return problems
    return [f"{path}: {problem}" for problem in _compare(shapes, tensor_shapes(config))]


def load(folder: str | Path, device: str | torch.device = "cpu") -> VQModel:
    """The network in `folder`, in float32, with every tensor accounted for."""
    folder = Path(folder).expanduser()
    if problems := find_problems(folder):
        raise VQError("\n".join(problems))
    model = hollow_model(read_config(folder))
    path = _weights_file(folder)
    stored = _read_ckpt(path, "cpu") if path.suffix == ".ckpt" else load_file(path)
    # Copied, so that the model does not depend on a mapped file that may be replaced.
    tensors = {
        name: stored.pop(name).to(device, torch.float32, copy=True) for name in model.state_dict()
    }
    model.load_state_dict(tensors, assign=True)
    return model


def save(model: VQModel, folder: str | Path) -> None:
    """Write `config.json` and `model.safetensors`, in the precision that the model has."""
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as scratch:
        weights, config = Path(scratch, "model.safetensors"), Path(scratch, "config.json")
        save_file(tensors, weights, metadata={"format": "pt"})
        config.write_text(json.dumps(model.config.to_dict(), indent=2) + "\n", encoding="utf-8")
        weights.chmod(config.stat().st_mode)  # safetensors writes for the owner alone
        for path in (weights, config):
            path.replace(folder / path.name)


def _weights_file(folder: Path) -> Path:
    """The release holds the same weights twice, and a clone may have fetched only one."""
    present = [folder / name for name in WEIGHT_FILES if (folder / name).is_file()]
    if not present:
        raise VQError(f"{folder} has no {' or '.join(WEIGHT_FILES)}; download one of them")
    for path in present:
        try:
            if not is_lfs_pointer(path):
                return path
        except OSError as error:
            raise VQError(f"{path} cannot be read: {error.strerror}") from error
    raise VQError(f"{present[0]} is a Git LFS pointer, not the weights; run `git lfs pull`")


def _read_shapes(path: Path) -> Shapes:
    if path.suffix == ".ckpt":
        return {name: tuple(tensor.shape) for name, tensor in _read_ckpt(path, "meta").items()}
    try:
        with safe_open(path, "pt") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise VQError(f"{path} is cut off or damaged; download it again") from error


def _read_ckpt(path: Path, device: str) -> dict[str, Tensor]:
    try:
        stored = torch.load(path, device, weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise VQError(
                f"{path} holds Python objects besides tensors, and loading those could run code; "
                "use model.safetensors, or save the state dict alone"
            ) from error
        raise VQError(f"{path} is cut off or damaged; download it again") from error
    if isinstance(stored, Mapping):
        stored = stored.get("state_dict", stored)
    if not isinstance(stored, Mapping):
        raise VQError(f"{path} holds no state dict; save the tensors under their names")
    return {str(name): value for name, value in stored.items() if isinstance(value, Tensor)}


def _compare(found: Shapes, needed: Shapes) -> list[str]:
    faults = {
        "missing": [name for name in needed if name not in found],
        "unexpected": [n for n in found if n not in needed and not n.startswith(_TRAINING_ONLY)],
        "misshapen": [
            f"{name} is {list(found[name])} where the config gives {list(shape)}"
            for name, shape in needed.items()
            if found.get(name, shape) != shape
        ],
    }
    return [
        f"{len(names)} {fault} tensor{'s' * (len(names) > 1)} ({', '.join(names[:3])}"
        f"{', ...' * (len(names) > 3)}); take the config and the weights from the same release"
        for fault, names in faults.items()
        if names
    ]
