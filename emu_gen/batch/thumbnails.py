"""Small copies of references and of large results, for the contact sheet.

The references themselves would not do: they may be huge, or in HEIC. Their copies show what an edit
has removed, so they go beside the folder, in `DIR.thumbnails`, and are not shared with it.
"""

import contextlib
import hashlib
import io
import os
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from emu_gen.batch.folder import STATE_FOLDER, BatchFolder
from emu_gen.batch.layouts import BatchItem
from emu_gen.batch.rows import PromptRow
from emu_gen.errors import InputError
from emu_gen.io import files
from emu_gen.request import Request

if TYPE_CHECKING:
    from PIL.Image import Image

_SIDE = 512
_LARGE = (4 * _SIDE) ** 2  # pixels
_INSIDE = f"{STATE_FOLDER}/thumbnails"
_NAMES = "[0-9a-f]" * 16 + ".jpg"


def _beside(folder: BatchFolder) -> str:
    return f"../{folder.home.resolve().name}.thumbnails"


def _name(parent: str, digest: str) -> str:
    """A path from the contact sheet."""
    return f"{parent}/{digest[:16]}.jpg"


def are_inside(folder: BatchFolder, row: PromptRow) -> bool:
    return any((folder.home / _name(_INSIDE, one)).exists() for one in row.references)


def existing(folder: BatchFolder, row: PromptRow) -> list[str]:
    """The addresses of the references' copies, from the contact sheet."""
    found = []
    for digest in row.references if folder.metadata else ():
        names = (_name(parent, digest) for parent in (_INSIDE, _beside(folder)))
        found += [name for name in names if (folder.home / name).exists()][:1]
    return [quote(name, errors="surrogateescape") for name in found]


def write_references(folder: BatchFolder, row: PromptRow, request: Request) -> None:
    """`request` has the references' bytes. With `embed_references` the copies go inside."""
    from emu_gen.media.pictures import ignore, open_picture

    if not row.references or not folder.metadata:
        return
    parent = _INSIDE if folder.holds(row) == "references" else _beside(folder)
    folder.check_present()
    for content, digest in zip(request.images, row.references, strict=True):
        if (
            isinstance(content, bytes)
            and not (path := folder.home / _name(parent, digest)).exists()
        ):
            # The folder above may be read-only, as in a container. The sheet then names the source.
            with contextlib.suppress(InputError):
                files.write_whole(path, _shrunk(open_picture(content, _LARGE, note=ignore)))


def write_result(folder: BatchFolder, item: BatchItem, picture: "Image") -> str | None:
    """Returns the copy's path, or None if a browser can show the result itself.

    It is named after the output, so that no copy of a result that was replaced stays behind.
    """
    from emu_gen.media.pictures import ignore, open_picture

    name = _result_name(item.name)
    if picture.width * picture.height > _LARGE or folder.layout.format == "tif":
        folder.write(folder.home / name, [_shrunk(open_picture(picture, _LARGE, note=ignore))])
        return name
    with files.writing(folder.home / name):
        (folder.home / name).unlink(missing_ok=True)
    return None


def of_references(folder: BatchFolder, names: list[str]) -> list[Path]:
    """All the copies but those of the results that have these names."""
    parents = (folder.home / parent for parent in (_INSIDE, _beside(folder)))
    found = {path for parent in parents for path in parent.glob(_NAMES)}
    for name in names if found else ():
        found.discard(folder.home / (folder.record(name) or {}).get("result_thumbnail", ""))
        found.discard(folder.home / _result_name(name))  # Another shard is about to record it.
    return sorted(found)


def _result_name(output: str) -> str:
    return _name(_INSIDE, hashlib.sha256(os.fsencode(output)).hexdigest())


def _shrunk(picture: "Image") -> bytes:
    picture.thumbnail((_SIDE, _SIDE))
    picture.save(data := io.BytesIO(), "JPEG", quality=85)
    return data.getvalue()
