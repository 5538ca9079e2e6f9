"""`--config FILE.yaml`: any option of the command, under its own name."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from emu_gen.errors import InputError
from emu_gen.io import files, scripts, values
from emu_gen.io.option_names import SIDES, by_option_name, join_sides
from emu_gen.io.yaml_text import parse_yaml
from emu_gen.options import ModelOptions
from emu_gen.request import Request

_TEXT = ("prompt", "negative_prompt")
_LITERAL = (*_TEXT, "vary")  # these may hold prompts
_PATHS = ("from", "file", "mask")
_MAYBE_PATHS = ("model", "vq", "tokenizer", "calibrate")  # or a hub id, or a switch
_SHORT_NAMES = {"images": "image", "o": "output", "save_path": "output"}
_MAX_EXPANSION = 100_000


def read_config(path: Path, known: Collection[str]) -> dict[str, Any]:
    text = files.read_text(path)
    scripts.refuse(path, text, "A config is YAML, with `option: value` lines.")
    loaded, _ = parse_yaml(text, path)
    if loaded is None:
        return {}
    if not isinstance(loaded, dict):
        raise InputError(f"{path}: a config file holds `option: value` lines")
    try:
        options = _interpolate(_by_name(loaded, known))
        return _locate(join_sides(options), path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None  # A file's keys are spelled as in Python.


def _by_name(loaded: dict[Any, Any], known: Collection[str]) -> dict[str, Any]:
    short = [other for other, name in _SHORT_NAMES.items() if name in known]
    sides = SIDES if "size" in known else ()
    options: dict[str, Any] = {}
    for key, value in by_option_name(
        loaded, [*known, *short, *sides], Request, ModelOptions
    ).items():
        if (name := _SHORT_NAMES.get(key, key)) in options:
            raise InputError(f"{name} is given twice")
        if name in _TEXT and isinstance(value, dict | list):
            raise InputError(f"{name} must be one text. Put it in quotes.")
        options[name] = value
    return {name: value for name, value in options.items() if value is not None}


def _interpolate(options: dict[str, Any]) -> dict[str, Any]:
    """OmegaConf's `${seed}` and `${oc.env:HOME}`. In a prompt they are just text."""
    settings = {name: value for name, value in options.items() if name not in _LITERAL}
    if "${" not in repr(settings):
        return options
    # Each value can repeat another several times, so the counts multiply.
    if math.prod(repr(one).count("${") or 1 for one in settings.values()) > _MAX_EXPANSION:
        raise InputError(f"its `${{...}}` could repeat a value more than {_MAX_EXPANSION:,} times")
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(settings), resolve=True)
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{cause}. For the characters themselves, write \\${{") from None
    return options | resolved


def _locate(options: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Makes input paths relative to the file, so that it works from any working directory."""

    def beside(value: Any) -> Any:
        return folder / values.path(value) if isinstance(value, str) and value else value

    if "image" in options:
        listed = options["image"] if isinstance(options["image"], list) else [options["image"]]
        options["image"] = [beside(one) for one in listed]
    options |= {name: beside(options[name]) for name in _PATHS if name in options}
    for name in _MAYBE_PATHS:
        value = options.get(name)
        if isinstance(value, str) and value not in ("", "demo") and beside(value).exists():
            options[name] = str(beside(value).absolute())
    if "lora" in options:
        options["lora"] = [
            (beside(name).absolute() if beside(name).exists() else name, scale)
            for name, scale in ModelOptions(lora=options["lora"]).lora or ()
        ]
    return options
