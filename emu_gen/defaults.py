"""Which options hold, where a request, a config file, a server and a model each give some."""

from collections.abc import Mapping
from typing import Any

from emu_gen.request import Request
from emu_gen.tasks import INTERLEAVED

# For an option, those of lower rank that it replaces, because they would settle the same thing.
_RIVALS = {
    "size": ("aspect", "keep_size"),
    "aspect": ("size", "keep_size"),
    "area": ("size",),
    "image": ("images",),
}
NO_DEFAULTS: Mapping[str, Any] = {}
_EDIT_ONLY = ("mask", "mask_mode", "mask_padding", "extend", "keep_size")


def overlay(base: Mapping[str, Any], winning: Mapping[str, Any]) -> dict[str, Any]:
    """Merges two sets of options. A shape in `winning` replaces one in `base`, however given."""
    given = {name: value for name, value in winning.items() if value is not None}
    dropped = {rival for name in given for rival in _RIVALS.get(name, ())}
    if chosen := _parallel_decoding(given):
        dropped |= _parallel_decoding(base) - chosen
    return {name: value for name, value in base.items() if name not in dropped} | given


def _parallel_decoding(options: Mapping[str, Any]) -> set[str]:
    """Which of a lag and a window above 1 are set. Each replaces the other, and may be text."""
    texts = {name: str(options.get(name)).strip() for name in ("lag", "window")}
    return {
        name for name, text in texts.items() if text.isdigit() and (name, text) != ("window", "1")
    }


def with_defaults(
    options: Mapping[str, Any], *stack: Mapping[str, Any], shape_edits: bool = False
) -> dict[str, Any]:
    """`options` and those defaults that suit their task. The first set in `stack` ranks highest.

    A reference sets the shape in place of a default size or aspect, unless `shape_edits` is true,
    as it is for the flags that a user gives to a whole batch.
    """
    filled = overlay({}, options)
    for defaults in stack:
        merged = overlay(defaults, filled)
        unsuited = _unsuited(merged, shape_edits) - filled.keys()
        filled = {name: value for name, value in merged.items() if name not in unsuited}
    return filled


def _unsuited(options: Mapping[str, Any], shape_edits: bool) -> set[str]:
    has_references = bool(options.get("images") or options.get("image"))
    task = str(options.get("task") or ("x2i" if has_references else "t2i")).strip().lower()
    unsuited: set[str] = set() if task == "x2i" else set(_EDIT_ONLY)
    if task == "t2i" and has_references:  # A part of that picture is drawn again.
        unsuited -= {"mask", "mask_mode"}
    if task == "ask":
        unsuited.update(Request.IMAGE_ONLY)
    elif task not in INTERLEAVED:
        unsuited.add("max_images")
    if (has_references or task == "x2i") and not shape_edits:
        unsuited.update(("size", "aspect"))
    return unsuited
