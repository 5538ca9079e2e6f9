"""`--config FILE.yaml`: any option of the command, under its own name."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from emu_gen.errors import InputError
from emu_gen.io import files, values
from emu_gen.io.yaml_text import parse_yaml

_TEXT = ("prompt", "negative_prompt")
_SOURCES = ("model", "vq", "tokenizer")
_ALIASES = {"images": "image", "o": "output"}


def read_config(path: Path, known: Collection[str]) -> dict[str, Any]:
    loaded, _ = parse_yaml(files.read_text(path), path)
    if loaded is None:
        return {}
    if not isinstance(loaded, dict):
        raise InputError(f"{path}: a config file holds `option: value` lines")
    names = [*known, *(other for other, name in _ALIASES.items() if name in known)]
    options: dict[str, Any] = {}
    for key, value in loaded.items():
        try:
            name = values.option_name(key, names)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        if (name := _ALIASES.get(name, name)) in options:
            raise InputError(f"{path}: {name} is given twice")
        if name in _TEXT and isinstance(value, dict | list):
            raise InputError(f"{path}: {name} must be one text. Put it in quotes.")
        options[name] = value
    options = {name: value for name, value in options.items() if value is not None}
    return _locate(_interpolate(options, path), path.parent)


def _interpolate(options: dict[str, Any], path: Path) -> dict[str, Any]:
    """OmegaConf's `${seed}` and `${oc.env:HOME}`. In a prompt they are just text."""
    settings = {name: value for name, value in options.items() if name not in _TEXT}
    if "${" not in repr(settings):
        return options
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(settings), resolve=True)
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{path}: {cause}. For the characters themselves, write \\${{") from None
    return options | resolved


def _locate(options: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Makes input paths relative to the file, so that it works from any working directory."""

    def beside(value: Any) -> Any:
        return folder / values.path(value) if isinstance(value, str) else value

    if "image" in options:
        listed = options["image"] if isinstance(options["image"], list) else [options["image"]]
        options["image"] = [beside(one) for one in listed]
    if "from" in options:
        options["from"] = beside(options["from"])
    for name in _SOURCES:
        value = options.get(name)
        if isinstance(value, str) and value not in ("", "demo") and beside(value).exists():
            options[name] = str(beside(value).absolute())
    return options
