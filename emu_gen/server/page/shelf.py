"""The page's pictures, in memory only. The least recently used make room."""

import io
import secrets
from collections import OrderedDict
from dataclasses import dataclass

from PIL import Image

from emu_gen.io.files import MIB
from emu_gen.media.metadata import picture_bytes
from emu_gen.pipeline import Picture
from emu_gen.server.planning import capture_notes, read_upload

LIMIT = 512 * MIB
_THUMBNAIL = 320  # pixels on the longer side


@dataclass(frozen=True)
class Item:
    data: bytes  # an upload as it came, or a PNG with its settings
    thumbnail: bytes
    caption: str = ""
    file_name: str | None = None  # to download it as. An upload has none

    @property
    def size(self) -> int:
        return len(self.data) + len(self.thumbnail)


def as_jpeg(image: Image.Image) -> bytes:
    image.save(out := io.BytesIO(), "JPEG", quality=88, subsampling=0)
    return out.getvalue()


def _thumbnail(image: Image.Image) -> bytes:
    scale = min(1.0, _THUMBNAIL / max(image.size))
    width, height = (max(1, round(side * scale)) for side in image.size)
    return as_jpeg(image.resize((width, height), reducing_gap=2.0))


def from_upload(data: bytes) -> tuple[Item, list[str]]:
    with capture_notes() as notes:
        return Item(data, _thumbnail(read_upload(data, "the picture"))), notes


def from_picture(picture: Picture) -> Item:
    image, request = picture.image, picture.settings.request
    number = f"-{picture.index + 1}" if picture.index else ""
    return Item(
        picture_bytes(image, "png", picture.settings),
        _thumbnail(image),
        f"{request['prompt'][:200]} · seed {request['seed']}",
        f"emu-gen-{request['seed']}{number}.png",
    )


class Shelf:
    """Used on the event loop alone. Names cannot be guessed, so no one sees another's pictures."""

    def __init__(self, limit: int = LIMIT) -> None:
        self._items: OrderedDict[str, Item] = OrderedDict()
        self._room = limit

    def add(self, item: Item) -> str:
        self._items[name := secrets.token_hex(16)] = item
        self._room -= item.size
        while self._room < 0 and len(self._items) > 1:
            self._room += self._items.popitem(last=False)[1].size
        return name

    def get(self, name: object) -> Item | None:
        if not isinstance(name, str) or name not in self._items:
            return None
        self._items.move_to_end(name)
        return self._items[name]
