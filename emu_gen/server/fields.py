"""Reads the fields of an API request. Each field is either honoured or refused by name."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from emu_gen.io import values
from emu_gen.request import OPTIONS
from emu_gen.server.errors import ApiError, bad_field

MAX_COUNT = 10
MAX_PARTIALS = 3

_REQUEST_FIELDS = [name for name in OPTIONS if name not in ("image", "images")]
_OPENAI_MODEL = re.compile(r"(gpt-image|chatgpt-image|dall-e)-.*")

# OpenAI's fields that we cannot honour. Each has the values that are accepted because they ask for
# what we do anyway, and the reason to give for any other value.
_UNSUPPORTED: dict[str, tuple[tuple[str, ...], str]] = {
    "mask": ((), "the model edits the whole picture. Say in the prompt what is to change."),
    "markup": ((), "the model takes no overlay. Draw it on the picture itself."),
    "background": (("auto", "opaque"), "the model draws opaque pictures only"),
    "response_format": (("b64_json",), "the server keeps no pictures, and replies in base64"),
    "quality": (
        ("auto", "high", "standard"),
        "the model has one quality. A smaller size is faster.",
    ),
    "input_fidelity": (("high",), "references are always read in full"),
    "moderation": (("auto", "low"), "the server has no content filter"),
    "store": (("false",), "the server stores no edits"),
    "style": ((), "describe the style in the prompt"),
    "complexity": ((), "the model has no such setting"),
    "frame_count": ((), "the model draws still pictures only"),
    "frame_duration_ms": ((), "the model draws still pictures only"),
    "svg": ((), "the model draws pixels only"),
    "previous_request_id": ((), "the server stores no edits. Send the picture again."),
    "encrypted_edit_state": ((), "a PNG from this server carries its own state"),
}
_READERS: dict[str, values.Reader] = {
    "model": values.text,
    "n": values.whole(1, MAX_COUNT),
    "stream": values.switch,
    "partial_images": values.whole(0, MAX_PARTIALS),
    "output_format": values.one_of(("png", "jpeg", "webp")),
    "output_compression": values.whole(0, 100),
    "safety_identifier": values.text,
    "user": values.text,
}


@dataclass(frozen=True)
class ApiOptions:
    request: dict[str, Any]  # the arguments for `Request`
    count: int
    stream: bool
    partials: int
    format: str
    compression: int | None
    caller: str | None  # OpenAI's safety identifier, which is only echoed
    notes: list[str]


def read_fields(
    fields: Mapping[str, Any], model: str, without: Collection[str] = (), stream: bool = False
) -> ApiOptions:
    """`without` are the fields that the route does not take, and `stream` is its default."""
    known = [
        name for name in (*_REQUEST_FIELDS, "guidance_scale", *_READERS) if name not in without
    ]
    options: dict[str, Any] = {}
    read: dict[str, Any] = {}
    for name, value in fields.items():
        if (stem := name.partition("[")[0]) in _UNSUPPORTED:
            _check_supported(stem, value)
        elif name not in known:
            close = difflib.get_close_matches(name[:100], known, n=1)
            remedy = f" Did you mean {close[0]}?" if close else ""
            raise bad_field(name, f"this route has no such field.{remedy}", "unknown_parameter")
        elif name in _READERS:
            try:
                read[name] = _READERS[name](value)
            except ValueError as error:
                raise bad_field(name, str(error)) from None
        else:
            options[name] = value
    notes = _model_notes(read.get("model", model), model)
    if "moderation" in fields:
        notes.append("The server has no content filter, so moderation has no effect.")
    parsed = ApiOptions(
        _as_options(options),
        read.get("n", 1),
        read.get("stream", stream),
        read.get("partial_images", 0),
        read.get("output_format", "png"),
        read.get("output_compression"),
        read.get("safety_identifier") or read.get("user"),
        notes,
    )
    if parsed.partials and not parsed.stream:
        raise bad_field("partial_images", "needs stream to be true")
    if parsed.format == "png" and parsed.compression not in (None, 100):
        raise bad_field("output_compression", "applies to jpeg and webp. A png loses nothing.")
    return parsed


def _check_supported(name: str, value: Any) -> None:
    allowed, reason = _UNSUPPORTED[name]
    if not allowed:
        raise bad_field(name, f"is not supported: {reason}", "unsupported_parameter")
    if (given := str(value).strip().lower()) not in allowed:
        cause = f"{given[:40]} is not supported, only {', '.join(allowed)}: {reason}"
        raise bad_field(name, cause, "unsupported_value")


def _as_options(options: dict[str, Any]) -> dict[str, Any]:
    if "prompt" not in options:
        raise bad_field("prompt", "is required", "missing_required_parameter")
    if "guidance_scale" in options:
        if "guidance" in options:
            raise bad_field("guidance", "is another name for guidance_scale. Give one of the two.")
        options["guidance"] = options.pop("guidance_scale")
    if str(options.get("size")).strip().lower() == "auto":
        del options["size"]
    return options


def _model_notes(asked: str, loaded: str) -> list[str]:
    """Many programs hard-code an OpenAI model name, so those names are accepted with a note."""
    if asked.lower() in (loaded.lower(), loaded.lower().rpartition("/")[2]):
        return []
    if _OPENAI_MODEL.fullmatch(asked):
        return [f"This server runs {loaded}, not {asked[:100]}."]
    raise no_such_model(asked, loaded)


def no_such_model(asked: str, loaded: str) -> ApiError:
    message = f"model: this server runs {loaded}, not {asked[:100]}"
    return ApiError(404, "model_not_found", message, "model")
