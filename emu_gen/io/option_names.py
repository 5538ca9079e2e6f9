"""Finds the option that a key of a file or of a request stands for, however it is spelled."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any

from emu_gen.errors import InputError
from emu_gen.io import values
from emu_gen.io.declarations import aliases_of, lookalikes_of

BAAI_DOCS = "docs/from-baai.md gives our name for each of BAAI's settings."
# BAAI's settings that are no option here, or that several options replace.
_BAAI_ONLY = (
    *("exp_name", "hf_device", "max_new_tokens", "prompts", "sampling_params", "save_to_proto"),
    *("special_tokens", "streaming", "template", "unc_prompt", "unconditional_type", "use_image"),
    *("vq_device", "vq_type"),
)
SIDES = ("width", "height", "target_width", "target_height")
_SHOWN_PROBLEMS = 20


def normalise(key: object) -> str:
    """`top_k` for `--top-k`, `Top K` or `topK`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(key).strip(" \t\n\xa0\u200b\ufeff-:"))
    return re.sub(r"[-\s]+", "_", words.lower())


def option_name(key: object, known: Collection[str], *owners: type) -> str:
    """The name in `known` that `key` stands for, as `Top-K` and `image_top_k` do for `top_k`.

    `owners` are the dataclasses that declare the options, and with them their other names.
    """
    name = normalise(key)
    if name in known or (name := aliases_of(*owners).get(name, name)) in known:
        return name
    if name in _BAAI_ONLY:
        remedy = BAAI_DOCS
    elif close := difflib.get_close_matches(lookalikes_of(*owners).get(name, name), known, n=1):
        remedy = f"Did you mean {close[0]}?"
    else:
        remedy = f"The options are: {', '.join(known)}."
    raise InputError(f"unknown option {values.shown(key)}. {remedy}")


def by_option_name(
    given: Mapping[Any, Any], known: Collection[str], *owners: type
) -> dict[str, Any]:
    """`given` under our names. Its unknown keys are reported together."""
    options: dict[str, Any] = {}
    problems = []
    for key, value in given.items():
        try:
            if (name := option_name(key, known, *owners)) in options:
                raise InputError(f"{name} is given twice, the second time as {key}.")
            options[name] = value
        except InputError as error:
            problems.append(error.message)
            if len(problems) == _SHOWN_PROBLEMS:
                break
    if problems:
        raise InputError("\n".join(problems))
    return options


def join_sides(options: dict[str, Any]) -> dict[str, Any]:
    """Replaces `width` and `height` with `size`. BAAI's `target_` pair counts codes, not pixels."""
    options = dict(options)
    for pair, scale in ((SIDES[:2], 1), (SIDES[2:], 16)):
        if given := [name for name in pair if name in options]:
            if "size" in options or len(given) == 1:
                raise InputError(f"give {pair[0]} and {pair[1]} together, or size")
            sides = (values.read_value(name, options.pop(name), values.whole(1)) for name in pair)
            options["size"] = tuple(scale * side for side in sides)
    return options
