"""The choice that `emu-gen use` saves, and which part of it each command takes. Loads no torch.

Only commands read it. Ranks and Ray's workers get their options from the command that starts them.
"""

import argparse
import json
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from emu_gen.checkpoint.source import check_version
from emu_gen.defaults import overlay
from emu_gen.errors import InputError, OptionError
from emu_gen.families.catalog import is_ours, known_model, short_name
from emu_gen.io import files, torchrun, values
from emu_gen.io.terminal import shell_words
from emu_gen.messages import Option, as_flag
from emu_gen.options import OPTIONS, ModelOptions

if TYPE_CHECKING:
    from emu_gen.batch.folder import BatchFolder

log = logging.getLogger("emu_gen")

FOLDER_VARIABLE = "EMU_GEN_CONFIG_DIR"
VERSION = 1
_STREAM_COMMANDS = ("parse", "encode", "decode")
_TRAINING_COMMANDS = ("train", "distill")
# They give other meanings to `lora`, `quantize` and `batch_size`, and have their own defaults.
_FOR_TRAINING = ("model", "revision", "vq", "tokenizer", "device")
# These take the choice whenever they are given no model. `generate`, `edit`, `ask` and `batch` may
# have theirs from a server, a picture or a folder, and with no model `bench` times random weights.
PLAIN_COMMANDS = (*_TRAINING_COMMANDS, "serve", "score", "check", "convert", *_STREAM_COMMANDS)


def path() -> Path:
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        from platformdirs import user_config_dir  # Commands that name their model run without it.

        folder = user_config_dir("emu-gen", False)
    return values.path(folder) / "choice.json"


def write(options: ModelOptions) -> None:
    """Its paths must be absolute. A known model is saved by its hub id, because a folder in some
    later working directory could have its short name."""
    if known := known_model(str(options.model)):
        options = replace(options, model=known.hub_id)
    stored = {"format": "emu-gen choice", "format_version": VERSION, "options": _set_in(options)}
    files.write_whole(path(), json.dumps(stored, indent=2).encode() + b"\n")


def read() -> dict[str, Any]:
    """The saved options, or none."""
    if not os.path.lexists(file := path()):
        return {}
    try:
        stored = json.loads(files.read_bytes(file, files.MIB))
        check_version("it", stored["format_version"], VERSION)
        if unknown := stored["options"].keys() - OPTIONS:
            raise InputError(f"this release has no option {min(unknown)!r}.")
        if (options := ModelOptions(**stored["options"])).model is None:
            raise InputError("it names no model.")
        return _set_in(options)
    except InputError as error:
        cause = str(error).rstrip(".")
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        cause = "it is damaged"
    raise InputError(
        f"the choice in {file} cannot be used: {cause}. `emu-gen use` chooses again, and "
        "`emu-gen use --reset` removes it."
    )


def _set_in(options: ModelOptions) -> dict[str, Any]:
    return {name: value for name in OPTIONS if (value := getattr(options, name)) is not None}


def as_arguments(options: Mapping[str, Any]) -> str:
    """As `emu-gen use` takes them: `u0-4b --quantize int4`."""
    words = [short_name(options["model"])]
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(as_flag(Option(name, value)))
        elif name != "model":
            for one in value if name == "lora" else [value]:
                words += [as_flag(Option(name)), str(one)]
    return shell_words(*words)


def fill_in(given: Mapping[str, Any], args: argparse.Namespace) -> dict[str, Any]:
    """`given` over the saved options that this command has, unless it names a model."""
    if "model" in given or not (choice := read()):
        return dict(given)
    if torchrun.launch() is not None:
        cause = "is needed under torchrun, where each node has its own saved choice."
        raise OptionError("model", cause)
    names = _FOR_TRAINING if args.command in _TRAINING_COMMANDS else vars(args)
    taken = {name: one for name, one in choice.items() if name in names and name not in given}
    left_out = [as_flag(Option(name)) for name in choice if name not in taken]
    without = f", without its {', '.join(left_out)}" if left_out else ""
    log.info("Using %s, as `emu-gen use` saved it%s.", as_arguments(taken), without)
    return overlay(taken, given)


def for_batch(
    given: Mapping[str, Any], args: argparse.Namespace, folder: "BatchFolder"
) -> dict[str, Any]:
    """As `fill_in`, but a folder that holds work goes on with the model that began it."""
    from emu_gen.media.settings import PRECISION_OPTIONS

    header = folder.read_header()
    if "model" in given or header is None or not any(folder.recorded_names()):
        return fill_in(given, args)
    record = header["model"]
    own = for_record(record)
    if not own and not is_ours(str(record["name"])):
        return dict(given)  # The batch refuses it, and names the model.
    recorded = {name: record.get(name) for name in ("revision", *PRECISION_OPTIONS)}
    own = {"model": record["name"]} | own | recorded
    own = {name: one for name, one in own.items() if one is not None and name not in given}
    log.info("Using %s, with which %s began.", as_arguments(own), folder.output)
    return overlay(own, given)


def for_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """The saved options, if they name the model of this picture or batch folder, and else none.

    They say where that model's folder is, and on which device to run it. The precision is the
    record's to set, and the saved adapters come only if they are the record's too.
    """
    from emu_gen.batch.identity import describe
    from emu_gen.media.settings import PRECISION_OPTIONS, adapters_in

    ours = describe(ModelOptions(**(choice := read())))
    if not choice or ours["name"] != record.get("name"):
        return {}
    left_out = set(PRECISION_OPTIONS)
    mine, theirs = ours.get("lora", []), adapters_in(dict(record))
    # An adapter on the hub has no digest until it is downloaded.
    keys = ("scale", "digest" if all(one["digest"] for one in mine) else "name")
    if any([one[key] for one in mine] != [one.get(key) for one in theirs] for key in keys):
        left_out.add("lora")
    return {name: value for name, value in choice.items() if name not in left_out}
