"""An answer as a folder: its pictures, `segments.json`, and a page that reads in order."""

import contextlib
import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from emu_gen.errors import InputError
from emu_gen.io import files
from emu_gen.media import story_page
from emu_gen.media.metadata import save_picture
from emu_gen.media.pictures import PictureInput, ignore, open_picture
from emu_gen.media.settings import Settings
from emu_gen.request import Encoded, Request
from emu_gen.stream.parser import TextKind

log = logging.getLogger("emu_gen")

VERSION = 1
SEGMENTS, PAGE = "segments.json", "index.html"
_FORMAT = "emu-gen story"


def embedded_references(request: Request) -> list[PictureInput]:
    """Those that a saved answer may hold. Answers are shared, so by default it holds none."""
    return [
        one for one in request.images if request.embed_references and not isinstance(one, Encoded)
    ]


class StoryFolder:
    """The folder is whole after every addition, so a run that is killed keeps what it made.

    Making one checks that the folder can be written. An earlier story in it is replaced, but only
    from the first addition on. Without `live`, only `finish` writes the page and the record, which
    would otherwise take quadratic time for thousands of pictures.
    """

    def __init__(
        self,
        folder: Path,
        prompt: str,
        references: Iterable[PictureInput] = (),
        seed: int | None = None,
        live: bool = True,
    ) -> None:
        self.folder = folder
        self.pictures: list[Path] = []
        self._live = live
        self._has_begun = False
        # A file may change before it is copied, so it is read now. Bytes can wait.
        self._references = [
            one if isinstance(one, bytes) else open_picture(one, note=ignore) for one in references
        ]
        self._record: dict[str, Any] = {
            "format": _FORMAT,
            "version": VERSION,
            "prompt": prompt,
            **({} if seed is None else {"seed": seed}),
            "references": [],
            "segments": [],
            "ended": None,
        }
        for name, mark in ((SEGMENTS, _FORMAT), (PAGE, story_page.MARK)):
            files.check_writable(path := folder / name)
            if path.is_file() and mark.encode() not in files.read_bytes(path)[:300]:
                raise InputError(f"{path} is not from emu-gen. Choose another folder.")

    @classmethod
    def for_request(cls, folder: Path, request: Request) -> "StoryFolder":
        story = cls(folder, request.prompt, embedded := embedded_references(request), request.seed)
        if omitted := len(request.images) - len(embedded):
            story._record["omitted_references"] = omitted  # so that training knows of them
        return story

    def may_replace(self) -> list[Path]:
        """The files that the story may write over, or remove."""
        pictures = (
            *self.folder.glob("image-[0-9][0-9][0-9]*.png"),
            *self.folder.glob("reference-[1-9].png"),
        )
        return [self.folder / SEGMENTS, self.folder / PAGE, *pictures]

    def add_text(self, kind: TextKind, text: str) -> None:
        if text.strip():
            self._record["segments"].append({"type": kind, "text": text})
            self._save()

    def add_picture(self, image: Image.Image, settings: Settings | None = None) -> Path:
        path = self.folder / f"image-{len(self.pictures) + 1:03d}.png"
        save_picture(image, path, settings)  # first, so that nothing names a missing file
        self.pictures.append(path)
        segment = {"type": "image", "file": path.name, "size": list(image.size)}
        self._record["segments"].append(segment | ({"grid": settings.grid} if settings else {}))
        self._save()
        return path

    def finish(self, ended: str) -> None:
        """`ended` says why, as a key of `story_page.ENDINGS`."""
        self._record["ended"] = ended
        self._save()
        if left := set(self.folder.glob("image-[0-9][0-9][0-9].png")) - set(self.pictures):
            log.warning("%s and any after it are left from an earlier story.", min(left))

    def _save(self) -> None:
        if not self._live and self._record["ended"] is None:
            return
        if not self._has_begun:
            self._replace_references()
            self._has_begun, self._references = True, []
        record = json.dumps(self._record, ensure_ascii=False, indent=2)
        files.write_whole(self.folder / SEGMENTS, f"{record}\n".encode())
        files.write_whole(self.folder / PAGE, story_page.render(self._record).encode())

    def _replace_references(self) -> None:
        """Those of an earlier story are removed, or they would be shared with this one."""
        for path in self.folder.glob("reference-[1-9].png"):
            with files.writing(path), contextlib.suppress(FileNotFoundError):
                if f'"file": "{path.name}"'.encode() in (self.folder / SEGMENTS).read_bytes():
                    path.unlink()
        listed = []
        for number, one in enumerate(self._references, 1):
            picture = open_picture(one, note=ignore) if isinstance(one, bytes) else one
            save_picture(picture, path := self.folder / f"reference-{number}.png")
            listed.append({"file": path.name, "size": list(picture.size)})
        self._record["references"] = listed
