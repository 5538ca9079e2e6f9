"""`POST /v1/images/inspect`: an uploaded picture as the server reads it, and its settings."""

import base64
from typing import Any

from emu_gen.errors import InputError
from emu_gen.media.metadata import picture_bytes, read_settings
from emu_gen.server.planning import capture_notes, read_upload

PREVIEW_SIDE = 1536


def inspect_picture(data: bytes) -> dict[str, Any]:
    """The preview lets a browser show formats that it cannot decode, such as HEIC and TIFF."""
    with capture_notes() as notes:
        picture = read_upload(data, "the picture")
        size = f"{picture.width}x{picture.height}"  # after shrinking, if it is huge
        picture.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
        try:
            found = read_settings(data)
        except InputError as error:
            found = None
            notes.append(str(error))
    settings = found and {
        "request": found.request,
        "model": found.model.get("name"),
        "references": len(found.references),
        "mask": found.mask is not None,
    }
    preview = base64.b64encode(picture_bytes(picture, "jpeg", quality=90)).decode()
    return {"size": size, "b64_json": preview, "settings": settings, "notes": notes}
