"""Small copies of the references, so that the contact sheet can show each beside its result.

The originals would not do: they lie outside the folder, and may be huge or in HEIC.
"""

import io
from pathlib import Path

from emu_gen.batch.folder import STATE_FOLDER, BatchFolder
from emu_gen.batch.rows import PromptRow

_SIDE = 512


def _name(reference_hash: str) -> str:
    return f"{STATE_FOLDER}/thumbnails/{reference_hash[:16]}.jpg"


def existing(folder: BatchFolder, row: PromptRow) -> list[str]:
    """Their paths from the contact sheet."""
    return [name for name in map(_name, row.references) if (folder.home / name).exists()]


def write(folder: BatchFolder, row: PromptRow) -> None:
    from emu_gen.media.pictures import open_picture

    for reference, name in zip(row.request.images, map(_name, row.references), strict=True):
        if not (folder.home / name).exists():
            picture = open_picture(Path(str(reference)), max_pixels=(4 * _SIDE) ** 2)
            picture.thumbnail((_SIDE, _SIDE))
            picture.save(data := io.BytesIO(), "JPEG", quality=85)
            folder.write(folder.home / name, [data.getvalue()])
