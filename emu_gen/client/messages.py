"""A request as the fields of `/v1/answers`, and that route's events and errors as our own."""

import base64
import contextlib
import io
import logging
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from emu_gen.errors import EmuError, InputError, OptionError, OutOfMemoryError
from emu_gen.io import files
from emu_gen.media.masks import UNNAMED, MaskError
from emu_gen.media.metadata import attach, read_settings
from emu_gen.media.originals import open_original
from emu_gen.media.pictures import PictureError, ignore, name_of, open_picture, opened
from emu_gen.media.settings import Settings
from emu_gen.messages import Message, Option
from emu_gen.pipeline.events import Diagonals, Done, Event, Passage, Picture, Result, Rows, Text
from emu_gen.request import Encoded, Reference, Request
from emu_gen.sizes import Grid
from emu_gen.stream.parser import ImageSegment, Segment, TextSegment

log = logging.getLogger("emu_gen")

_MAX_FILE = 2048 * files.MIB


def to_fields(request: Request) -> dict[str, Any]:
    mask = {} if request.mask is None else {"mask": _picture_field(request.mask)}
    pictures: dict[str, Any] = {"image": [_picture_field(one) for one in request.images]} | mask
    if request.is_blended and _is_cmyk(request.images[0]):
        pictures["output_format"] = "tiff"  # A PNG cannot hold it.
    # Whatever the server's default, only the user may put their references into a result.
    return {"embed_references": False} | request.options() | pictures


def _is_cmyk(picture: Reference) -> bool:
    file = picture.picture if isinstance(picture, Encoded) else picture
    with contextlib.suppress(InputError), opened(file or b"") as image:  # The server says why not.
        return image.mode == "CMYK"
    return False


def _picture_field(picture: Reference) -> str | dict[str, Any]:
    """A file travels as it is, so that the server reads exactly what a local run would."""
    if isinstance(picture, Encoded):
        pixels = {} if picture.picture is None else {"picture": _picture_field(picture.picture)}
        return {name: getattr(picture, name) for name in ("grid", "codes", "vq", "digest")} | pixels
    if isinstance(picture, Image.Image):
        details = {key: picture.info[key] for key in ("exif", "dpi") if key in picture.info}
        format = "TIFF" if picture.mode == "CMYK" else "PNG"
        picture.save(out := io.BytesIO(), format, compress_level=1, **details)
        data = out.getvalue()
    else:
        data = picture if isinstance(picture, bytes) else files.read_bytes(Path(picture), _MAX_FILE)
    return f"data:;base64,{base64.b64encode(data).decode()}"


def read_error(error: dict[str, Any], request: Request | None = None) -> EmuError:
    """The error that the same fault would raise without a server."""
    message = _message(error["parts"])
    if request is not None and (picture := error["picture"]):  # The server knows no file's name.
        index, fault = picture["index"], _message(picture["fault"])
        if error["option"] == "mask" and request.mask is not None:
            return MaskError(name_of(request.mask, UNNAMED), fault)
        if index is not None and not isinstance(reference := request.images[index], Encoded):
            return PictureError(name_of(reference, f"image {index + 1}"), fault, index)
    if error["type"] == "server_error":
        kind = OutOfMemoryError if error["code"] == "out_of_memory" else EmuError
        return kind("on the server: ", message)
    return OptionError(error["option"], message) if error["option"] else InputError(message)


def _message(parts: list[Any]) -> Message:
    return Message(*(p if isinstance(p, str) else Option(p["option"], p["value"]) for p in parts))


class RemoteAnswer:
    """Collects what the server says of one answer."""

    def __init__(self, key: Hashable, request: Request) -> None:
        self.key, self.request = key, request
        self.tokens: list[int] = []
        self._preview: dict[str, Any] | None = None
        self._grid = Grid(0, 0)
        self._pictures: list[Picture] = []
        self._segments: list[Segment] = []
        self._notes: list[str] = []

    def read(self, event: dict[str, Any]) -> Event | None:
        """A later release may send other kinds of event, which are skipped."""
        match event["type"].removeprefix("answer."):
            case "started":
                self.request = replace(self.request, seed=event["seed"])
                self._notes = list(map(_message, event["note_parts"]))
                for note in self._notes:
                    log.warning(note)
            case "tokens":
                self.tokens += event["ids"]
            case "text.delta":
                return Text(self.key, event["kind"], event["text"])
            case "text.done":
                self._segments.append(TextSegment(event["kind"], (), event["text"]))
                return Passage(self.key, event["kind"], event["text"])
            case "image.rows" | "image.diagonals" as kind:
                self._grid = Grid(*event["grid"])
                state = self.key, event["index"], self._grid, event["rows"], event.get("diagonals")
                return Rows(*state) if kind == "image.rows" else Diagonals(*state)
            case "image.partial":
                self._preview = event
            case "image.done":
                return self._picture(event)
            case "completed":
                return Done(self.key, self._result(event))
        return None

    def take_preview(self) -> Image.Image | None:
        """The finished rows, if the server has sent them since the last call."""
        event, self._preview = self._preview, None
        if event is None:
            return None
        canvas = open_picture(base64.b64decode(event["b64_json"]))
        if "diagonals" in event:  # as locally: the whole picture, grey where it is not drawn
            return canvas
        return canvas.crop((0, 0, canvas.width, canvas.height * event["rows"] // self._grid.rows))

    def _picture(self, event: dict[str, Any]) -> Picture:
        with opened(base64.b64decode(event["b64_json"])) as file:
            image, settings = open_original(file, "the result", ignore)[1], read_settings(file)
        if settings is not None:
            attach(image, settings)
        if settings is None:  # from `serve --no-metadata`
            settings = Settings({}, {}, self._grid, ())
        self._preview = None
        self._segments.append(ImageSegment(settings.grid, settings.codes))
        self._pictures.append(Picture(self.key, event["index"], image, settings))
        return self._pictures[-1]

    def _result(self, event: dict[str, Any]) -> Result:
        return Result(
            request=self.request,
            images=[picture.image for picture in self._pictures],
            settings=[picture.settings for picture in self._pictures],
            segments=self._segments,
            tokens=self.tokens,
            passes=event["passes"],
            seconds=event["seconds"],
            ended=event["ended"],
            notes=self._notes,
            prompt_tokens=event["prompt_tokens"],
            logprobs=event.get("logprobs"),
        )
