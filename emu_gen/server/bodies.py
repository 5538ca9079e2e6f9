"""Parses a JSON or multipart body into its fields, and the bytes of its references and mask."""

import base64
import binascii
import json
import re
from typing import Any, NamedTuple, TypeVar

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request

from emu_gen.io import values
from emu_gen.request import MAX_REFERENCES, Encoded
from emu_gen.server.errors import ApiError, bad_field
from emu_gen.server.planning import RequestPlanner
from emu_gen.sizes import MAX_SIDE, Grid

MAX_TEXT = 32_000  # characters in one field. It is OpenAI's limit for a prompt.
# Each parsed value takes up to 80 bytes. This many leave room for two prompts made of commas.
MAX_JSON_VALUES = 100_000
_PARSED_AT_ONCE = 64 * 1024  # A larger body waits for the reader thread.

_REFERENCE = re.compile(r"images?(\[\d*\])?")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_NOT_FETCHED = (
    "the server fetches no URL and opens no path or file id. Upload the picture itself, or give "
    "it as a data: URL in base64."
)

T = TypeVar("T")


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
    references = []
    for name in [name for name in fields if _REFERENCE.fullmatch(name)]:
        given = fields.pop(name)
        listed = given if isinstance(given, list) else [] if given is None else [given]
        references += [(name, one) for one in listed]
    _check_count(len(references))
    mask = None if (given := fields.pop("mask", None)) is None else _decode_data_url("mask", given)
    fields = {name: _short(name, value) for name, value in fields.items() if value is not None}
    return RequestBody(fields, [_reference(name, one) for name, one in references], mask)


def _reference(name: str, given: Any) -> bytes | Encoded:
    """A picture, or the codes that a picture's settings keep of its reference."""
    if not isinstance(given, dict) or set(given) - {"picture"} != {"grid", "codes", "vq"}:
        return _decode_data_url(name, given)
    picture = _decode_data_url(name, given["picture"]) if "picture" in given else None
    try:
        grid = Grid(*map(values.whole(1, MAX_SIDE), given["grid"]))
        if len(codes := tuple(map(values.whole(0), given["codes"]))) != grid.codes:
            raise ValueError
        return Encoded(grid, codes, values.text(given["vq"]), picture)
    except (TypeError, ValueError):
        cause = "a reference in codes needs a grid of [rows, columns], and that many whole numbers"
        raise bad_field(name, cause) from None


async def _from_form(request: Request) -> RequestBody:
    try:
        form = await request.form(max_files=32, max_fields=100)
    except HTTPException as error:
        raise ApiError(400, "invalid_form", f"the form cannot be read: {error.detail}") from None
    try:
        fields: dict[str, Any] = {}
        references: list[bytes | Encoded] = []
        _check_count(sum(bool(_REFERENCE.fullmatch(name)) for name, _ in form.multi_items()))
        for name, value in form.multi_items():
            if _REFERENCE.fullmatch(name):
                references.append(await _picture(name, value))
            elif name in fields:
                raise bad_field(name, "is given twice")
            elif value != "":  # An empty form field stands for null.
                fields[name] = await _picture(name, value) if name == "mask" else _text(name, value)
        return RequestBody(fields, references, fields.pop("mask", None))
    finally:
        await form.close()


async def _picture(name: str, value: str | UploadFile) -> bytes:
    return _decode_data_url(name, value) if isinstance(value, str) else await value.read()


def _text(name: str, value: str | UploadFile) -> str:
    if name == "markup":  # One of OpenAI's files, which `read_fields` refuses with its reason.
        return "(a file)"
    if not isinstance(value, str):
        raise bad_field(name, "cannot be a file. Pictures go in image or image[].")
    return _short(name, value)


def _short(name: str, value: T) -> T:
    if (length := len(str(value))) > MAX_TEXT:
        raise bad_field(name, f"{length:,} characters, and the limit is {MAX_TEXT:,}")
    return value


def _check_count(count: int) -> None:
    if count > MAX_REFERENCES:
        raise bad_field("image", f"{count} references, and the limit is {MAX_REFERENCES}")


def _decode_data_url(name: str, given: Any) -> bytes:
    url = given.get("image_url") if isinstance(given, dict) and len(given) == 1 else given
    if not isinstance(url, str) or not (start := _DATA_URL.match(url)):
        raise bad_field(name, _NOT_FETCHED, "unsupported_value")
    try:
        encoded = url[start.end() :].encode("ascii").translate(None, b" \t\r\n")
        return base64.b64decode(encoded, validate=True)
    except (binascii.Error, ValueError):
        raise bad_field(name, "the data: URL is not valid base64") from None
