"""Cells that name files."""

import os
import re
from pathlib import Path
from typing import Any

from emu_gen.io import values

PICTURE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".gif", ".tif", ".tiff", ".bmp", ".avif"),
    *(".heic", ".heif", ".hif", ".jp2", ".ico", ".ppm", ".pgm", ".pbm", ".psd", ".qoi", ".tga"),
)


def is_picture(name: Any) -> bool:
    """Whether it is text that ends as the name of a picture's file does."""
    return isinstance(name, str) and name.strip().lower().endswith(PICTURE_SUFFIXES)


def locate(cell: Any, folder: Path) -> Path:
    """The file that a cell names, from `folder`. Raises ValueError if the cell is no text.

    Also accepts backslashes, and the quotes that Windows' `Copy as path` adds.
    """
    name = values.text(cell).strip()
    paths = [folder / values.path(one) for one in (name, name.strip('"').replace("\\", "/"))]
    return next((path for path in paths if os.path.lexists(path)), paths[0])


def locate_all(cell: Any, folder: Path) -> list[Path]:
    """The files of a list, or of a text that joins them with `|`, `;` or line breaks.

    A text that names an existing file is never split.
    """
    if isinstance(cell, str):
        cell = [cell] if os.path.lexists(locate(cell, folder)) else re.split(r"[|;\n]", cell)
    if not isinstance(cell, list) or not all(isinstance(one, str) for one in cell):
        raise ValueError("must be a path, or a list of paths")
    return [locate(one, folder) for one in cell if one.strip()]
