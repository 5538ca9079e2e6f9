"""Small copies of references and of large results, for the contact sheet.

The references themselves would not do: they lie outside the folder, and may be huge or in HEIC.
"""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from emu_gen.batch.folder import STATE_FOLDER, BatchFolder
from emu_gen.batch.layouts import BatchItem
from emu_gen.batch.rows import PromptRow

if TYPE_CHECKING:
    from PIL.Image import Image

_SIDE = 512
_LARGE = (4 * _SIDE) ** 2  # pixels


def _name(digest: str) -> str:
    return f"{STATE_FOLDER}/thumbnails/{digest[:16]}.jpg"


def existing(folder: BatchFolder, row: PromptRow) -> list[str]:
    """The paths of the references' copies, from the contact sheet."""
    return [name for name in map(_name, row.references) if (folder.home / name).exists()]


def write_references(folder: BatchFolder, row: PromptRow) -> None:
    from emu_gen.media.pictures import open_picture

    for reference, name in zip(row.request.images, map(_name, row.references), strict=True):
        if not (folder.home / name).exists():
            _write(folder, name, open_picture(Path(str(reference)), max_pixels=_LARGE))


def write_result(folder: BatchFolder, item: BatchItem, picture: "Image") -> str | None:
    """Returns the copy's path, or None if the sheet can show the result itself."""
    if picture.width * picture.height <= _LARGE:
        return None
    _write(folder, name := _name(item.digest), picture.copy())
    return name


def _write(folder: BatchFolder, name: str, picture: "Image") -> None:
    picture.thumbnail((_SIDE, _SIDE))
    picture.save(data := io.BytesIO(), "JPEG", quality=85)
    folder.write(folder.home / name, [data.getvalue()])
