"""Parses a JSON or multipart body into its fields, and the bytes of its references and mask."""

import base64
import json
import re
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request

from emu_gen.io.declarations import aliases_of
from emu_gen.request import MAX_REFERENCES, Encoded
from emu_gen.request import Request as ModelRequest
from emu_gen.server.errors import ApiError, bad_field
from emu_gen.server.planning import RequestPlanner
from emu_gen.sizes import MAX_SIDE, Grid

MAX_TEXT = 32_000  # characters in one field. It is OpenAI's limit for a prompt.
# Each parsed value takes up to 80 bytes. This many leave room for two prompts made of commas.
MAX_JSON_VALUES = 100_000
_PARSED_AT_ONCE = 64 * 1024  # A larger body waits for the reader thread.

_ALIASES = aliases_of(ModelRequest)
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_NOT_FETCHED = (
    "the server fetches no URL and opens no path or file id. Upload the picture itself, or give "
    "it as a data: URL in base64."
)


Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]


class Codes(BaseModel, extra="forbid"):
    """A reference as codes, as a picture's settings can keep it."""

    grid: tuple[Side, Side] = Field(description="rows and columns")
    codes: tuple[NonNegativeInt, ...] = Field(fail_fast=True)
    vq: str = Field(description="the fingerprint of the VQ network that the codes belong to")
    digest: str | None = Field(None, pattern="^[0-9a-f]{64}$", description="of the original")
    picture: str | None = Field(
        None,
        description="for keep_size or a mask: a data: URL that gives the size, and the pixels "
        "outside the mask",
    )


class RequestBody(NamedTuple):
    fields: dict[str, Any]
    references: list[bytes | Encoded]
    mask: bytes | None


async def read_body(request: Request, planner: RequestPlanner) -> RequestBody:
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return await _from_form(request)
    # Any other body is read as JSON, because `curl -d` labels JSON as a URL-encoded form.
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
    return _from_json(data) if len(data) < _PARSED_AT_ONCE else await planner.read(_from_json, data)


def _from_json(data: bytearray) -> RequestBody:
    # Every value but the first follows one of these marks, so this bounds the parser's memory.
    if sum(data.count(mark) for mark in (b",", b"[", b"{")) > MAX_JSON_VALUES:
        message = f"the body has more than the limit of {MAX_JSON_VALUES:,} JSON values"
        raise ApiError(413, "request_too_large", message)
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, "invalid_json", f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "invalid_json", 'the body must be an object, as in {"prompt": "a fox"}')
    items = []
    for name, value in fields.items():
        is_list = _our_name(name) == "images" and isinstance(value, list)
        if value is not None:
            items += [(name, one) for one in value] if is_list else [(name, value)]
    return _separate_pictures(items)


def _our_name(name: str) -> str:
    return "images" if re.fullmatch(r"images?(\[\d*\])?", name) else _ALIASES.get(name, name)


def _separate_pictures(items: list[tuple[str, Any]]) -> RequestBody:
    """`items` are the body's names and values. A form's files come as bytes."""
    listed = [(name, value) for name, value in items if _our_name(name) == "images"]
    if len(listed) > MAX_REFERENCES:
        raise bad_field("image", f"{len(listed)} references, and the limit is {MAX_REFERENCES}")
    fields: dict[str, Any] = {}
    for name, value in items:
        if (ours := _our_name(name)) == "images":
            continue
        if (key := "mask" if ours == "mask" else name) in fields:
            raise bad_field(name, "is given twice")
        fields[key] = _picture(name, value) if key == "mask" else _text(name, value)
    return RequestBody(fields, [_reference(*item) for item in listed], fields.pop("mask", None))


def _reference(name: str, given: Any) -> bytes | Encoded:
    if not isinstance(given, dict) or "codes" not in given:
        return _picture(name, given)
    cause = "a reference in codes needs vq, a grid of [rows, columns], and that many whole numbers"
    try:
        found = Codes.model_validate(given)
    except ValidationError:
        raise bad_field(name, cause) from None
    if len(found.codes) != (grid := Grid(*found.grid)).codes:
        raise bad_field(name, cause)
    picture = None if found.picture is None else _picture(name, found.picture)
    return Encoded(grid, found.codes, found.vq, picture, found.digest)


async def _from_form(request: Request) -> RequestBody:
    try:
        form = await request.form(max_files=32, max_fields=100)
    except HTTPException as error:
        raise ApiError(400, "invalid_form", f"the form cannot be read: {error.detail}") from None
    try:
        items = [
            (name, value if isinstance(value, str) else await value.read())
            for name, value in form.multi_items()
            if value != "" or _our_name(name) == "images"  # An empty field stands for null.
        ]
    finally:
        await form.close()
    return _separate_pictures(items)


def _text(name: str, value: Any) -> Any:
    if name == "markup":  # One of OpenAI's files, which `read_fields` refuses with its reason.
        return "(a file)"
    if isinstance(value, bytes):
        raise bad_field(name, "cannot be a file. Pictures go in image or image[].")
    if (length := len(str(value))) > MAX_TEXT:
        raise bad_field(name, f"{length:,} characters, and the limit is {MAX_TEXT:,}")
    return value


def _picture(name: str, given: Any) -> bytes:
    if isinstance(given, bytes):
        return given
    url = given.get("image_url") if isinstance(given, dict) and len(given) == 1 else given
    if not isinstance(url, str) or not (start := _DATA_URL.match(url)):
        raise bad_field(name, _NOT_FETCHED, "unsupported_value")
    try:
        encoded = url[start.end() :].encode("ascii").translate(None, b" \t\r\n")
        return base64.b64decode(encoded, validate=True)
    except ValueError:
        raise bad_field(name, "the data: URL is not valid base64") from None
