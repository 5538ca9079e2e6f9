"""`--from PICTURE`: the options that made one of our pictures."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from emu_gen.defaults import overlay
from emu_gen.errors import InputError
from emu_gen.families.catalog import DEMO, DEMOS, known_model
from emu_gen.media.metadata import is_unaltered, read_settings
from emu_gen.media.pictures import read_file
from emu_gen.media.settings import Settings, describe_adapters
from emu_gen.request import OPTIONS, Encoded

log = logging.getLogger("emu_gen")

_STORED = set(OPTIONS) - {"image", "images", "mask"}  # a picture must never make us open a path


def stored_options(
    source: Path | bytes, given: Mapping[str, Any], loads_model: bool
) -> dict[str, Any]:
    """The options in a picture. `given` are the user's own, which will override them."""
    path = "standard input" if isinstance(source, bytes) else str(source)
    data = source if isinstance(source, bytes) else read_file(source)
    settings = read_settings(data, path)
    if settings is None or not settings.request:
        raise InputError(f"{path} holds no emu-gen settings, so there is nothing to replay")
    if unknown := [name for name in settings.request if name not in _STORED]:
        raise InputError(f"{path} uses {', '.join(unknown)}, which this release does not know")
    model, options = settings.model, dict(settings.request)
    options |= {name: model[name] for name in ("dtype", "quantize", "kv_cache") if model.get(name)}
    if settings.references:
        vq = str(model.get("vq"))
        options["images"] = [Encoded(one.grid, one.codes, vq) for one in settings.references]
        if settings.request.get("keep_size") and not given.keys() & {"image", "mask"}:
            _check_can_stand_in(data, path, settings)
            options["images"][0] = replace(options["images"][0], picture=data)
    if settings.mask:
        options["mask"] = settings.mask
        if "image" in given and "mask" not in given:
            log.info("The mask stored in %s is used. --mask gives another.", path)
    if "image" in given and options.get("task") == "t2i":
        del options["task"]  # it becomes an edit
    if "size" in overlay(options, given) and not settings.references and "image" not in given:
        options.pop("area", None)  # a stored default with no effect, which would draw a note
    if "model" not in given:
        options["model"] = name = str(model.get("name"))
        if loads_model and not _is_ours(name):
            raise InputError(
                f"{path} was made with the model {name[:200]!r}, which emu-gen does not know. A "
                "picture may not choose what is downloaded or opened. Give --model."
            )
        log.info("%s was made with the model %s.", path, name[:200])
    if adapters := describe_adapters(model):
        if loads_model and "lora" not in given and "model" not in given:
            raise InputError(
                f"{path} was made with the adapters {adapters}. A picture may not choose what is "
                "downloaded or opened. Give them with --lora, or give --model to do without."
            )
        log.info("%s was made with the adapters %s.", path, adapters)
    return options


def _is_ours(name: str) -> bool:
    """A folder would be loaded in place of the model whose name it has, except for `demo`."""
    if name in DEMOS:
        return name == DEMO or not Path(name).is_dir()
    return known_model(name) is not None


def _check_can_stand_in(data: bytes, path: str, settings: Settings) -> None:
    """A result can stand in for its source, whose size it has, and its pixels outside the mask."""
    if settings.mask and not is_unaltered(data):
        raise InputError(
            f"{path} is a masked edit that was compressed or altered, so it no longer has its "
            "source's pixels. Give the source with --image."
        )
