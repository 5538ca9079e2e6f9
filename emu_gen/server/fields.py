"""Reads the fields of an API request. Each is honoured, noted as having no effect, or refused."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from emu_gen.io import values
from emu_gen.io.declarations import declared
from emu_gen.request import Request
from emu_gen.server.errors import ApiError, bad_field

MAX_COUNT = 10
MAX_PARTIALS = 3

_OPENAI_MODEL = re.compile(r"(gpt-image|chatgpt-image|dall-e)-.*")


class ApiField(NamedTuple):
    read: values.Reader
    schema: dict[str, Any]  # for the OpenAPI document
    help: str


def _whole(low: int, high: int, help: str) -> ApiField:
    schema = {"type": "integer", "minimum": low, "maximum": high}
    return ApiField(values.whole(low, high), schema, help)


def _choice(choices: tuple[str, ...], help: str) -> ApiField:
    return ApiField(values.one_of(choices), {"type": "string", "enum": list(choices)}, help)


def _switch(help: str) -> ApiField:
    return ApiField(values.switch, {"type": "boolean"}, help)


def _text(help: str) -> ApiField:
    return ApiField(values.text, {"type": "string"}, help)


# The fields that are not options of `Request`.
API_FIELDS = {
    "model": _text("the loaded model's name. OpenAI's names are accepted with a note"),
    "n": _whole(1, MAX_COUNT, "how many answers to make. Answer i has the seed plus i"),
    "stream": _switch("reply with server-sent events"),
    "partial_images": _whole(0, MAX_PARTIALS, "evenly spaced partial pictures for each picture"),
    "previews": _switch("partial pictures in JPEG, as many as the preview budget allows"),
    "tokens": _switch("also send the generated ids, in answer.tokens events, and the prompt's"),
    "output_format": _choice(("png", "jpeg", "webp"), "the format of the pictures (default: png)"),
    "output_compression": _whole(0, 100, "the quality of a jpeg or webp"),
    "response_format": _choice(("b64_json", "url"), "url gives each picture as a data: URL"),
    "metadata": _switch("false leaves the settings out of the pictures"),
    "width": _whole(1, 10**9, "with height, another way to give size"),
    "height": _whole(1, 10**9, "with width, another way to give size"),
    "safety_identifier": _text("is echoed in the reply"),
    "user": _text("another name for safety_identifier"),
}
ALIASES = {"guidance_scale": "guidance", "cfg_scale": "guidance"}

# Hints that clients send for other models. Each has the values that ask for what we do anyway, and
# the reason that a note gives for any other value.
_NO_STEPS = ((), "The model draws code by code, and not in denoising steps")
HINTS: dict[str, tuple[tuple[str, ...], str]] = {
    "quality": (("auto", "high", "standard"), "The model has one quality"),
    "style": ((), "The model takes its style from the prompt"),
    "input_fidelity": (("high",), "References are always read in full"),
    "moderation": ((), "The server has no content filter"),
    "steps": _NO_STEPS,
    "num_inference_steps": _NO_STEPS,
    "sampler": _NO_STEPS,
    "sampler_name": _NO_STEPS,
    "scheduler": _NO_STEPS,
}

# OpenAI's fields that ask for a result which we cannot give. Each has the values that are accepted,
# and the reason for refusing any other.
_UNSUPPORTED: dict[str, tuple[tuple[str, ...], str]] = {
    "markup": ((), "the model takes no overlay. Draw it on the picture itself."),
    "background": (("auto", "opaque"), "the model draws opaque pictures only"),
    "store": (("false",), "the server stores no edits"),
    "complexity": ((), "the model has no such setting"),
    "frame_count": ((), "the model draws still pictures only"),
    "frame_duration_ms": ((), "the model draws still pictures only"),
    "svg": ((), "the model draws pixels only"),
    "previous_request_id": ((), "the server stores no edits. Send the picture again."),
    "encrypted_edit_state": ((), "a PNG from this server carries its own state"),
}


@dataclass(frozen=True)
class ApiOptions:
    request: dict[str, Any]  # the arguments for `Request`
    count: int
    stream: bool
    partials: int
    previews: bool
    tokens: bool
    format: str
    compression: int | None
    as_url: bool
    metadata: bool
    caller: str | None  # OpenAI's safety identifier, which is only echoed
    notes: list[str]


def route_fields(task: str | None) -> list[str]:
    """The fields of the route for `task`, which is None for /v1/answers, but for its pictures."""
    without = ["task", "max_images", "previews", "tokens"] if task else ["response_format"]
    without += ["keep_size"] if task == "t2i" else []
    names = ("prompt", *declared(Request), *ALIASES, *API_FIELDS)
    return [name for name in names if name not in without]


def read_fields(
    fields: Mapping[str, Any], task: str | None, model: str, metadata: bool = True
) -> ApiOptions:
    """`task` is the route's, as for `route_fields`. `metadata` is whether the server gives any."""
    options, read, notes = _sort_fields(fields, route_fields(task))
    notes += _model_notes(read.get("model") or model, model)
    if read.get("metadata") and not metadata:
        notes.append("This server puts no settings in pictures, so metadata has no effect.")
    parsed = ApiOptions(
        ({} if task else {"task": "story"}) | _request_options(options, read),
        read.get("n", 1),
        read.get("stream", task is None),
        read.get("partial_images", 0),
        read.get("previews", False),
        read.get("tokens", False),
        read.get("output_format", "png"),
        read.get("output_compression"),
        read.get("response_format") == "url",
        metadata and read.get("metadata", True),
        read.get("safety_identifier") or read.get("user"),
        notes,
    )
    if task is None and not parsed.stream:
        raise bad_field("stream", "this route always streams", "unsupported_value")
    if parsed.partials and not parsed.stream:
        raise bad_field("partial_images", "needs stream to be true")
    if parsed.format == "png" and parsed.compression not in (None, 100):
        raise bad_field("output_compression", "applies to jpeg and webp. A png loses nothing.")
    if parsed.as_url and parsed.stream:
        notes.append("Events always hold b64_json, so response_format has no effect.")
    return parsed


def _sort_fields(
    fields: Mapping[str, Any], known: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """Returns the options of `Request` as they are, the API's own fields parsed, and notes."""
    options, read, notes = {}, {}, []
    for name, value in fields.items():
        if (stem := name.partition("[")[0]) in _UNSUPPORTED:
            _check_supported(stem, value)
        elif name in HINTS:
            usual, reason = HINTS[name]
            if str(value).strip().lower() not in (*usual, ""):
                notes.append(f"{reason}, so {name} has no effect.")
        elif name not in known:
            close = difflib.get_close_matches(name[:100], known, n=1)
            remedy = f" Did you mean {close[0]}?" if close else ""
            raise bad_field(name, f"this route has no such field.{remedy}", "unknown_parameter")
        elif name in API_FIELDS:
            read[name] = values.read_value(name, value, API_FIELDS[name].read)
        elif (option := ALIASES.get(name, name)) in options:
            cause = "is given under two of its names: guidance, guidance_scale and cfg_scale"
            raise bad_field(option, f"{cause}. Give one of them.")
        else:
            options[option] = value
    return options, read, notes


def _check_supported(name: str, value: Any) -> None:
    allowed, reason = _UNSUPPORTED[name]
    if not allowed:
        raise bad_field(name, f"is not supported: {reason}", "unsupported_parameter")
    if (given := str(value).strip().lower()) not in allowed:
        cause = f"{given[:40]} is not supported, only {', '.join(allowed)}: {reason}"
        raise bad_field(name, cause, "unsupported_value")


def _request_options(options: dict[str, Any], read: Mapping[str, Any]) -> dict[str, Any]:
    if "prompt" not in options:
        raise bad_field("prompt", "is required", "missing_required_parameter")
    # Clients send these values to mean that the server should choose.
    for name, unset in (("size", "auto"), ("seed", "-1")):
        if str(options.get(name)).strip().lower() == unset:
            del options[name]
    if sides := [read[name] for name in ("width", "height") if name in read]:
        if len(sides) == 1:
            raise bad_field("height" if "width" in read else "width", "is needed for the size too")
        if values.read_value("size", options.setdefault("size", sides), values.size) != (*sides,):
            raise bad_field("size", "differs from width and height. Give one of the two.")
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
