"""Turns every failure into an HTTP status and a body in OpenAI's error format."""

import re
from typing import Any

from emu_gen.errors import EmuError, InputError, OptionError, OutOfMemoryError
from emu_gen.request import OPTIONS

_FIELDS = {"guidance": "guidance_scale", "images": "image"}  # Python's name: the API's name
_FLAG = re.compile(r"(?<![\w-])(--[a-z]+(-[a-z]+)*|-n)\b")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(EmuError):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers or {}

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


def bad_field(name: str, cause: str, code: str = "invalid_value") -> ApiError:
    name = name[:100]
    return ApiError(400, code, f"{name}: {cause}", name)


def with_field_names(text: str) -> str:
    """Replaces the flags of request options by their field names. Other flags are kept."""

    def field(flag: re.Match[str]) -> str:
        name = flag[0].lstrip("-").replace("-", "_")
        return _FIELDS.get(name, name) if name in (*OPTIONS, "n") else flag[0]

    return _FLAG.sub(field, text)


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, OptionError):
        return bad_field(
            _FIELDS.get(error.option, error.option), with_field_names(str(error.cause))
        )
    if isinstance(error, InputError):
        param = "prompt" if str(error).startswith("the prompt") else None
        return ApiError(400, "invalid_value", with_field_names(str(error)), param)
    if isinstance(error, OutOfMemoryError):
        return ApiError(503, "out_of_memory", with_field_names(str(error)))
    if isinstance(error, MemoryError):
        return ApiError(503, "out_of_memory", "out of memory. Try again, or send less.")
    if isinstance(error, EmuError):
        return ApiError(500, "generation_failed", str(error))
    # The message of an unexpected exception could reveal paths on this machine.
    return ApiError(500, "internal_error", "the request failed. The server's log has the cause.")
