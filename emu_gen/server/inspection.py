"""`POST /v1/images/inspect`: an uploaded picture as the server reads it, and its settings."""

import base64
from typing import Any, cast

from emu_gen.errors import InputError
from emu_gen.media.metadata import picture_bytes, read_settings, reference_digest
from emu_gen.media.pictures import LARGE_PICTURE, PictureError, ignore, open_picture
from emu_gen.media.settings import PRECISION_OPTIONS, Settings, adapters_in
from emu_gen.messages import Message
from emu_gen.server import schemas
from emu_gen.server.errors import notes_of
from emu_gen.server.planning import MAX_KEPT, pixels_in

PREVIEW_SIDE = 1536


def inspect_picture(data: bytes) -> schemas.Inspection:
    """The preview lets a browser show formats that it cannot decode, such as HEIC and TIFF."""
    notes: list[Message] = []
    try:
        found = read_settings(data)
    except PictureError:
        raise
    except InputError as error:
        found = None
        notes.append(error.message)
    # An edit that keeps its size reads even a large source whole, which gives another digest.
    is_shrunk = LARGE_PICTURE < pixels_in(data) <= MAX_KEPT
    whole = reference_digest(open_picture(data, note=ignore)) if is_shrunk else None
    picture = open_picture(data, LARGE_PICTURE, note=notes.append)
    size, digest = f"{picture.width}x{picture.height}", reference_digest(picture)
    picture.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
    return {
        "size": size,
        "digest": digest,
        "full_size_digest": whole,
        "b64_json": base64.b64encode(picture_bytes(picture, "jpeg", quality=90)).decode(),
        "settings": None if found is None else _stored(found),
        **notes_of(notes),
    }


def _stored(found: Settings) -> schemas.StoredSettings:
    return {
        **settings_of(found.request, found.model),
        "model": found.model.get("name"),
        "references": len(found.references),
        "reference_digests": [reference.digest for reference in found.references],
        "mask": found.mask is not None,
    }


def settings_of(request: dict[str, Any], model: dict[str, Any]) -> schemas.Settings:
    """`model` is as pictures record it."""
    return {
        "request": request,
        "options": {name: model.get(name) for name in PRECISION_OPTIONS},
        "adapters": cast(list[schemas.Adapter], adapters_in(model)),
    }
