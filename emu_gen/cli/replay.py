"""`--from PICTURE`: the options that made one of our pictures."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from emu_gen.checkpoint.adapter_config import STATE_DICT
from emu_gen.cli import saved
from emu_gen.defaults import overlay
from emu_gen.errors import InputError, OptionError
from emu_gen.families.catalog import is_ours
from emu_gen.media.metadata import is_unaltered, read_settings
from emu_gen.media.pictures import LARGE_PICTURE, name_of, read_file
from emu_gen.media.settings import (
    PRECISION_OPTIONS,
    Settings,
    StoredMask,
    adapters_in,
    describe_adapters,
)
from emu_gen.options import Lora, ModelOptions
from emu_gen.pipeline.references import read_reference
from emu_gen.request import OPTIONS, Encoded, Request

log = logging.getLogger("emu_gen")

# A picture must never make us open a path, nor put the user's own references into the result.
_STORED = set(OPTIONS) - {"image", "images", "mask", "embed_references"}
_SHAPE = ("size", "aspect", "area")


def stored_options(
    source: Path | bytes, given: Mapping[str, Any], loads_model: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options in a picture, and its `Settings.model`.

    `given` are the user's own options, which will override the picture's.
    """
    path = "standard input" if isinstance(source, bytes) else str(source)
    data = source if isinstance(source, bytes) else read_file(source)
    settings = read_settings(data, path)
    if settings is None or not settings.request:
        raise InputError(f"{path} holds no emu-gen settings, so there is nothing to replay")
    if not settings.can_replay:
        raise InputError(
            f"{path} was drawn with a logits_processor in Python, so it cannot be replayed"
        )
    if unknown := [name for name in settings.request if name not in _STORED]:
        raise InputError(f"{path} uses {', '.join(unknown)}, which this release does not know")
    model, options = settings.model, {"lag": "off"} | settings.request  # whatever the default is
    options |= {name: model[name] for name in PRECISION_OPTIONS if model.get(name)}
    key, is_drawn = None, options.get("task") == given.get("task", "t2i") == "t2i"
    if "image" in given:
        is_kept = bool(overlay(options, given).get("keep_size")) or "mask" in given
        key = _compare_references(path, settings, given["image"], is_kept)
    elif is_drawn and "mask" in given:  # A part of the picture is drawn again, at its own size.
        options = {name: one for name, one in options.items() if name not in _SHAPE}
        options["images"] = [source if isinstance(source, Path) and source.is_file() else data]
    elif settings.references:
        options["images"] = _embedded_references(data, path, settings, given)
    if settings.mask and "mask" not in given:
        options["mask"] = _stored_mask(path, settings.mask, key)
        if "image" in given:
            log.info("The mask stored in %s is used. --mask gives another.", path)
    if "image" in given and options.get("task") == "t2i" and not settings.mask:
        del options["task"]  # it becomes an edit
    if "size" in overlay(options, given) and not settings.references and "image" not in given:
        options.pop("area", None)  # a stored default with no effect, which would draw a note
    if "model" not in given:
        options["model"] = name = str(model.get("name"))
        same = saved.for_record(model) if loads_model else {}
        if loads_model and not (same or is_ours(name)):
            raise InputError(
                f"{path} was made with the model {name[:200]!r}, which emu-gen does not know. A "
                "picture may not choose what is downloaded or opened. Give --model."
            )
        log.info("%s was made with the model %s.", path, name[:200])
        if same:
            options |= same
            log.info("Using %s, as `emu-gen use` saved it.", saved.as_arguments(same))
    if adapters := describe_adapters(model):
        if "lora" in given or "lora" in options or "model" in given:
            log.info("%s was made with the adapters %s.", path, adapters)
        elif loads_model:  # A server's adapters are compared with them.
            is_unsaved = any(one.get("name") == STATE_DICT for one in adapters_in(model))
            raise InputError(
                f"{path} was made with the adapters {adapters}. A picture may not choose what is "
                "downloaded or opened. Give them with --lora, or give --model to do without."
                + " A state dict must first be saved, with PEFT's save_pretrained."
                * is_unsaved
            )
    return options, model


def split_adapters(
    options: ModelOptions, made_with: dict[str, Any]
) -> tuple[ModelOptions, tuple[Lora, ...]]:
    """The options with the adapters to merge, and those to switch, as the picture had them.

    The two ways round differently, so a replay has to take the same one.
    """
    records, given = adapters_in(made_with), options.lora or ()
    merged = sum(not one.get("switched") for one in records)
    if merged == len(records):
        return options, ()
    return replace(options, lora=given[:merged]), given[merged:]


def _embedded_references(
    data: bytes, path: str, settings: Settings, given: Mapping[str, Any]
) -> list[Encoded]:
    if not all(one.codes for one in settings.references):
        count = len(settings.references)
        which = "its reference. Give it" if count == 1 else f"its {count} references. Give each"
        raise InputError(f"{path} does not hold {which} with --image.")
    vq = str(settings.model.get("vq"))
    embedded = [Encoded(one.grid, one.codes, vq, digest=one.digest) for one in settings.references]
    # The codes show one part of the source, and these options could choose another.
    is_cropped = settings.request.get("mask_padding", "all") != "all"
    moving = {"mask", "mask_padding", "extend", *(["area"] if is_cropped else [])}
    if settings.is_blended and (moved := sorted(moving & given.keys())):
        cause = f"{path} holds only the codes of its source. Give the source with --image."
        raise OptionError(moved[0], cause)
    if settings.request.get("keep_size") and not moving & given.keys():
        # The result stands in for its source, whose size it has, and its pixels outside the mask.
        if settings.is_blended and not is_unaltered(data):
            raise InputError(
                f"{path} is a masked edit that was compressed or altered, so it no longer has its "
                "source's pixels. Give the source with --image."
            )
        embedded[0] = replace(embedded[0], picture=data)
    return embedded


def _compare_references(path: str, settings: Settings, given: Any, is_kept: bool) -> bytes | None:
    """Says where `--image` differs from the picture's references. Flags win, so that is no error.

    Returns the key of the first reference, if it is the right one. `is_kept` says how the edit
    will read that one, which then need not be read twice.
    """
    if not settings.references:
        return None
    sources = Request("any prompt", images=given).images
    digests, keys = [one.digest for one in settings.references], {}
    if len(sources) != len(digests):
        count = "1 reference" if len(digests) == 1 else f"{len(digests)} references"
        log.warning(
            "%s was made from %s, not %d, so the result will differ.", path, count, len(sources)
        )
    for index, (source, digest) in enumerate(zip(sources, digests, strict=False)):
        if digest is None:
            continue
        picture, origin, *_ = read_reference(source, index, is_kept=is_kept and index == 0)
        assert not isinstance(picture, Encoded)
        if origin.digest not in digests and picture.width * picture.height > LARGE_PICTURE:
            origin = read_reference(source, index, LARGE_PICTURE).origin  # as a server reads it
        if origin.digest == digest:
            keys[index] = origin.key
            continue
        fault = f"not reference {index + 1} of {path}"
        if origin.digest in digests:
            fault = (
                f"reference {digests.index(origin.digest) + 1} of {path}, not reference {index + 1}"
            )
        log.warning("%s is %s, so the result will differ.", name_of(picture), fault)
    return keys.get(0)


def _stored_mask(path: str, mask: StoredMask, key: bytes | None) -> bytes:
    if not mask.is_encrypted:
        return mask.data
    if not mask.data:
        raise InputError(f"{path} is a masked edit that does not hold its mask. Give --mask.")
    if key is None:
        raise InputError(
            f"{path} is a masked edit, and only its own source unlocks its mask. Give that with "
            "--image, or give --mask."
        )
    return mask.decrypt(key)
