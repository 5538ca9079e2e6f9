"""`serve --adapter`: the names by which callers choose an adapter. Loads no torch."""

import re
from pathlib import Path
from typing import Any

from emu_gen.families.catalog import DEMOS, KNOWN_MODELS
from emu_gen.io import values
from emu_gen.options import Lora, read_lora

_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)


def read_named(value: Any, folder: Path = Path()) -> dict[str, Lora]:
    """From `NAME=PATH[:SCALE]` texts, or a config's mapping. A path may start from `folder`."""
    if isinstance(value, dict):
        value = [f"{name}={path or ''}" for name, path in value.items()]
    named: dict[str, Lora] = {}
    for text in value if isinstance(value, list) else [value]:
        name, _, path = str(text).partition("=")
        if not path:
            shown = values.shown(text)
            raise ValueError(f"must be NAME=PATH[:SCALE], as in ink=runs/ink:0.5, not {shown}")
        if not _NAME.fullmatch(name):
            raise ValueError(
                "a name has up to 64 ASCII letters, digits, dots, dashes and underscores, and "
                f"starts with a letter or a digit. {values.shown(name)} does not."
            )
        if name.lower() in (*DEMOS, *(model.name for model in KNOWN_MODELS)):
            raise ValueError(f"{name} is the name of a model. Choose another.")
        if name.lower() in map(str.lower, named):  # A request's `model` ignores case.
            raise ValueError(f"the name {name} is given twice")
        named[name] = read_lora(path).located(folder)
    return named
