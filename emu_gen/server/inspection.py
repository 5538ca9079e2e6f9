"""`POST /v1/images/inspect`: an uploaded picture as the server reads it, and its settings."""

import base64
from typing import Any, cast

from emu_gen.errors import InputError
from emu_gen.media.metadata import picture_bytes, read_settings
from emu_gen.media.settings import PRECISION_OPTIONS, Settings, adapters_in
from emu_gen.server import schemas
from emu_gen.server.errors import notes_of
from emu_gen.server.planning import capture_notes, read_upload

PREVIEW_SIDE = 1536


def inspect_picture(data: bytes) -> schemas.Inspection:
    """The preview lets a browser show formats that it cannot decode, such as HEIC and TIFF."""
    with capture_notes() as notes:
        picture = read_upload(data, "the picture")
        size = f"{picture.width}x{picture.height}"  # after shrinking, if it is huge
        picture.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
        try:
            found = read_settings(data)
        except InputError as error:
            found = None
            notes.append(error.message)
    settings = None if found is None else _stored(found)
    preview = base64.b64encode(picture_bytes(picture, "jpeg", quality=90)).decode()
    return {"size": size, "b64_json": preview, "settings": settings, **notes_of(notes)}


def _stored(found: Settings) -> schemas.StoredSettings:
    return {
        **settings_of(found.request, found.model),
        "model": found.model.get("name"),
        "references": len(found.references),
        "mask": found.mask is not None,
    }


def settings_of(request: dict[str, Any], model: dict[str, Any]) -> schemas.Settings:
    """`model` is as pictures record it."""
    return {
        "request": request,
        "options": {name: model.get(name) for name in PRECISION_OPTIONS},
        "adapters": cast(list[schemas.Adapter], adapters_in(model)),
    }
