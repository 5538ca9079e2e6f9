"""`--mask MASKS`: a folder that holds a mask for each picture, under the picture's name."""

import unicodedata
from collections import defaultdict
from pathlib import Path

from emu_gen.errors import OptionError
from emu_gen.io import files
from emu_gen.tables.paths import is_picture


class MaskFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in files.list_folder(folder):
            if is_picture(path.name):
                self._by_stem[_folded(path.stem)].append(path)
        self._missing: dict[str, None] = {}

    def mask_for(self, picture: Path) -> Path | None:
        """`a.png` or `a.jpg.png` for `a.jpg`. If there is none, `check_complete` will say so."""
        found = self._by_stem[_folded(picture.name)] or self._by_stem[_folded(picture.stem)]
        found = [path for path in found if path.name == picture.name] or found
        if not found:
            self._missing[picture.name] = None
            return None
        if len(found) > 1:
            listed = " and ".join(path.name for path in found)
            raise OptionError(
                "mask", f"{listed} could each be the mask of {picture.name}. Keep one."
            )
        if found[0].resolve() == picture.resolve():
            raise OptionError("mask", "is the pictures' own folder. Put the masks in another.")
        return found[0]

    def check_complete(self) -> None:
        if self._missing:
            raise OptionError(
                "mask",
                f"{self._folder} has no mask for {', '.join(self._missing)}. Name each mask as its "
                "picture is named, with any ending.",
            )


def _folded(name: str) -> str:
    """Disks differ in whether they keep case, and in how they store accents."""
    return unicodedata.normalize("NFC", name).casefold()
