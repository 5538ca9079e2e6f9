"""Ways to spoil a checkpoint's folder."""

import json

import pytest
from safetensors.torch import load_file, save_file

from emu_gen.checkpoint.preflight import inspect
from emu_gen.errors import CheckpointError
from emu_gen.options import ModelOptions

FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
INDEX = "model.safetensors.index.json"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5\n"


def edit_json(path, **changes):
    """A value of `...` removes its key."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def all_tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: t.clone() for file in files for name, t in load_file(file).items()}


def store(folder, tensors):
    """Replaces the weights by a single file."""
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors")


def refusal(model, **options):
    with pytest.raises(CheckpointError) as caught:
        inspect(ModelOptions(model=model, **options))
    return str(caught.value)
