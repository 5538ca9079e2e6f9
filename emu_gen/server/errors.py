"""Turns every failure into an HTTP status and a body in OpenAI's error format."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING

from emu_gen.errors import (
    EmuError,
    InputError,
    OptionError,
    OutOfMemoryError,
    PromptError,
    TooLongError,
)
from emu_gen.media.masks import MaskError
from emu_gen.media.pictures import PictureError
from emu_gen.messages import Message, Option, Part, as_flag
from emu_gen.request import OPTIONS

if TYPE_CHECKING:  # `serve --help` imports this module, also where Pydantic is not installed.
    from emu_gen.server import schemas

_FIELDS = {"guidance": "guidance_scale", "images": "image"}  # Python's name: the API's name
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def as_field(option: Option) -> str:
    """The API's spelling: `guidance_scale: 1`. An option that only `serve` takes is its flag."""
    if option.name not in (*OPTIONS, "n"):
        return as_flag(option)
    name = _FIELDS.get(option.name, option.name)
    return name if option.value is None else f"{name}: {json.dumps(option.value)}"


def parts_of(message: Part) -> "schemas.Parts":
    """A message as data, so that a client can spell the options in its own way."""
    return [
        part if isinstance(part, str) else {"option": part.name, "value": part.value}
        for part in Message(message).parts
    ]


def notes_of(notes: Iterable[Part]) -> "schemas.Notes":
    messages = list(dict.fromkeys(map(Message, notes)))
    return {
        "notes": [message.render(as_field) for message in messages],
        "note_parts": [parts_of(message) for message in messages],
    }


class ApiError(EmuError):
    """`param` is the field at fault. If the message follows that name, `option` is set too."""

    def __init__(
        self,
        status: int,
        code: str,
        message: Part,
        *,
        param: str | None = None,
        option: str | None = None,
        picture: "schemas.PictureFault | None" = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.picture, self.headers = status, code, picture, headers or {}
        self.param, self.option = param or option, "images" if option == "image" else option

    def body(self) -> "schemas.ErrorReply":
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        text = self.message.render(as_field)
        return {
            "error": {
                "message": f"{self.param}: {text}" if self.option else text,
                "type": _TYPES.get(self.status, usual),
                "param": self.param,
                "code": self.code,
                "option": self.option,
                "parts": parts_of(self.message),
                "picture": self.picture,
            }
        }


def bad_field(name: str, cause: Part, code: str = "invalid_value") -> ApiError:
    return ApiError(400, code, cause, option=name[:100])


def as_api_error(error: BaseException) -> ApiError:
    match error:
        case ApiError():
            return error
        case PictureError(index=index, fault=fault):
            picture: schemas.PictureFault = {"index": index, "fault": parts_of(fault)}
            return ApiError(400, "invalid_image", error.message, param="image", picture=picture)
        case MaskError(cause=cause, fault=fault):
            picture = {"index": None, "fault": parts_of(fault)}
            return ApiError(400, "invalid_value", cause, option="mask", picture=picture)
        case OptionError(option=option, cause=cause):
            return ApiError(400, "invalid_value", cause, param=_FIELDS.get(option), option=option)
        case TooLongError():
            return ApiError(400, "context_length_exceeded", error.message, param="prompt")
        case PromptError():
            return ApiError(400, "invalid_value", error.message, param="prompt")
        case InputError():
            return ApiError(400, "invalid_value", error.message)
        case OutOfMemoryError():
            return ApiError(503, "out_of_memory", error.message)
        case MemoryError():
            return ApiError(503, "out_of_memory", "out of memory. Try again, or send less.")
        case EmuError():
            return ApiError(500, "generation_failed", error.message)
    # The message of an unexpected exception could reveal paths on this machine.
    return ApiError(500, "internal_error", "the request failed. The server's log has the cause.")
