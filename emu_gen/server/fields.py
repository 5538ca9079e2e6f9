"""Reads the fields of an API request. Each is honoured, noted as having no effect, or refused."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, Field

from emu_gen.io import values
from emu_gen.io.declarations import aliases_of, declared, lookalikes_of
from emu_gen.request import Request
from emu_gen.server.errors import ApiError, bad_field
from emu_gen.server.schemas import Format

MAX_COUNT = 10
MAX_PARTIALS = 3

_OPENAI_MODEL = re.compile(r"(gpt-image|chatgpt-image|dall-e)-.*")


def _read_by(reader: values.Reader) -> BeforeValidator:
    """The readers of the options, so that all fields take the same text and fail alike."""
    return BeforeValidator(lambda value, info: values.read_value(info.field_name, value, reader))


Switch = Annotated[bool, _read_by(values.switch)]
Text = Annotated[str, _read_by(values.text)]
Count = Annotated[int, Field(ge=1, le=MAX_COUNT), _read_by(values.whole(1, MAX_COUNT))]
Partials = Annotated[int, Field(ge=0, le=MAX_PARTIALS), _read_by(values.whole(0, MAX_PARTIALS))]
Percent = Annotated[int, Field(ge=0, le=100), _read_by(values.whole(0, 100))]
Pixels = Annotated[int, Field(ge=1), _read_by(values.whole(1, 10**9))]
OutputFormat = Annotated[Format, _read_by(values.one_of(get_args(Format)))]
ResponseFormat = Annotated[Literal["b64_json", "url"], _read_by(values.one_of(("b64_json", "url")))]


class ApiFields(BaseModel):
    """The fields that are not options of `Request`."""

    model: Text = Field(
        "",
        description="an id from /v1/models: the loaded model, which is the default, or one of its "
        "adapters. OpenAI's names get the loaded model, with a note",
    )
    n: Count = Field(1, description="how many answers to make. Answer i has the seed plus i")
    stream: Switch = Field(False, description="send server-sent events, as /v1/answers always does")
    partial_images: Partials = Field(0, description="evenly spaced partial pictures for each")
    previews: Switch = Field(False, description="as many partial JPEGs as their budget allows")
    tokens: Switch = Field(False, description="also send the generated ids, and the prompt's")
    output_format: OutputFormat = Field("png", description="the format of the pictures")
    output_compression: Percent | None = Field(None, description="the quality of a jpeg or webp")
    response_format: ResponseFormat = Field("b64_json", description="url gives data: URLs")
    metadata: Switch = Field(True, description="false leaves the settings out of the pictures")
    server_defaults: Switch = Field(True, description="false ignores the defaults given to serve")
    width: Pixels | None = Field(None, description="with height, another way to give size")
    height: Pixels | None = Field(None, description="with width, another way to give size")
    safety_identifier: Text = Field("", description="is echoed in the reply")
    user: Text = Field("", description="another name for safety_identifier")


class ApiOptions(ApiFields):
    """All that a caller asked for, but for the pictures."""

    request: dict[str, Any]  # the arguments for `Request`
    notes: list[str]
    opaque: bool  # whether the caller wants no transparency, even where the source has some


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


def route_fields(task: str | None) -> dict[str, str]:
    """Each field of the route for `task`, but for its pictures, and our own name for it.

    `task` is None for /v1/answers.
    """
    without = ["images", "mask"]
    without += ["task", "max_images", "previews", "tokens"] if task else ["response_format"]
    without += ["keep_size", "mask_mode", "mask_padding", "extend"] if task == "t2i" else []
    ours = ("prompt", *declared(Request), *ApiFields.model_fields)
    names = {name: name for name in ours} | aliases_of(Request)
    return {name: own for name, own in names.items() if own not in without}


def read_fields(
    fields: Mapping[str, Any], task: str | None, models: Collection[str], metadata: bool = True
) -> ApiOptions:
    """`task` is the route's, as for `route_fields`. `metadata` is whether the server gives any.

    `models` are the ids that it offers, the default first. The result's `model` is one of them.
    """
    given, hints = _known_fields(fields, route_fields(task))
    request = given if task else {"task": "story", "stream": True, **given}
    own = {name: request.pop(name) for name in ApiFields.model_fields if name in request}
    opaque = str(fields.get("background")).strip().lower() == "opaque"
    options = ApiOptions(**own, request=request, notes=hints, opaque=opaque)
    notes = options.notes
    _settle_model(options, models)
    _settle_request(options)
    if task is None and not options.stream:
        raise bad_field("stream", "this route always streams", "unsupported_value")
    if options.partial_images and not options.stream:
        raise bad_field("partial_images", "needs stream to be true")
    if options.output_format in ("png", "tiff") and options.output_compression not in (None, 100):
        cause = f"applies to jpeg and webp. A {options.output_format} loses nothing."
        raise bad_field("output_compression", cause)
    if options.response_format == "url" and options.stream:
        notes.append("Events always hold b64_json, so response_format has no effect.")
    if "metadata" in own and options.metadata and not metadata:
        notes.append("This server puts no settings in pictures, so metadata has no effect.")
    options.metadata &= metadata
    return options


def _known_fields(
    fields: Mapping[str, Any], known: Mapping[str, str]
) -> tuple[dict[str, Any], list[str]]:
    """Returns the fields that have an effect, under our own names, and notes on the others."""
    names: dict[str, str] = {}  # our own: the caller's
    notes = []
    for name, value in fields.items():
        if (stem := name.partition("[")[0]) in _UNSUPPORTED:
            _check_supported(stem, value)
        elif name in HINTS:
            usual, reason = HINTS[name]
            if str(value).strip().lower() not in (*usual, ""):
                notes.append(f"{reason}, so {name} has no effect.")
        elif name not in known:
            meant = lookalikes_of(Request).get(name, name[:100])
            close = difflib.get_close_matches(meant, [*known, "image", "mask"], n=1)
            remedy = f" Did you mean {close[0]}?" if close else ""
            raise bad_field(name, f"this route has no such field.{remedy}", "unknown_parameter")
        elif (first := names.setdefault(known[name], name)) != name:
            raise bad_field(known[name], f"is given as {first} and as {name}. Give one of them.")
    return {own: fields[name] for own, name in names.items()}, notes


def _check_supported(name: str, value: Any) -> None:
    allowed, reason = _UNSUPPORTED[name]
    if not allowed:
        raise bad_field(name, f"is not supported: {reason}", "unsupported_parameter")
    if (given := str(value).strip().lower()) not in allowed:
        cause = f"{given[:40]} is not supported, only {', '.join(allowed)}: {reason}"
        raise bad_field(name, cause, "unsupported_value")


def _settle_request(options: ApiOptions) -> None:
    """Puts what other APIs say in their own way into `options.request`."""
    request, sides = options.request, (options.width, options.height)
    if "prompt" not in request:
        raise bad_field("prompt", "is required", "missing_required_parameter")
    # Clients send these values to mean that the server should choose.
    for name, unset in (("size", "auto"), ("seed", "-1")):
        if str(request.get(name)).strip().lower() == unset:
            del request[name]
    if any(sides):
        if not all(sides):
            raise bad_field("height" if options.width else "width", "is needed for the size too")
        if values.read_value("size", request.setdefault("size", sides), values.size) != sides:
            raise bad_field("size", "differs from width and height. Give one of the two.")


def _settle_model(options: ApiOptions, models: Collection[str]) -> None:
    """Many programs hard-code an OpenAI model name, so those names are accepted with a note."""
    loaded = next(iter(models))
    asked = options.model or loaded
    options.model = next((name for name in models if is_called(name, asked)), loaded)
    if not is_called(options.model, asked):
        if not _OPENAI_MODEL.fullmatch(asked):
            raise no_such_model(asked, models)
        options.notes.append(f"This server runs {loaded}, not {asked[:100]}.")


def is_called(model: str, name: str) -> bool:
    """A name may be in any case, and leave out the owner of a hub id."""
    return name.lower() in (model.lower(), model.lower().rpartition("/")[2])


def no_such_model(asked: str, models: Collection[str]) -> ApiError:
    loaded, *adapters = models
    cause = f"this server runs {loaded}, not {asked[:100]}"
    cause += f". Its adapters are: {', '.join(adapters)}." if adapters else ""
    return ApiError(404, "model_not_found", cause, option="model")
