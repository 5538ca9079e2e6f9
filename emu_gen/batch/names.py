"""The names of a batch's files, which come from ids, source pictures and varied options."""

import hashlib
import re
from typing import Any

from emu_gen.errors import OptionError
from emu_gen.tables.paths import is_picture

MAX_ID_BYTES = 150

# What some systems forbid in a name, control characters and line breaks, the marks that reorder
# text, and surrogates. The joiners that Persian and emoji need are allowed.
_UNSAFE = re.compile(
    r'[/\\:*?"<>|\0-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]'
)
_LABEL_BYTES = 24


def read_id(value: Any) -> str | None:
    if value is None:
        return None
    name = str(value).strip()
    is_plain = type(value) in (str, int) and name[:1] not in ("", ".") and not _UNSAFE.search(name)
    if is_plain and len(name.encode()) <= MAX_ID_BYTES:
        return name
    remedy = "If it is just data, add --keep id."
    if is_picture(value):
        remedy = "If it is the picture to edit, add --column image=id."
    raise OptionError(
        "id",
        f"names the row's files: use up to {MAX_ID_BYTES} bytes, no control or direction marks, "
        f'none of / \\ : * ? " < > |, and no dot at the start. {remedy}',
    )


def id_from_file_name(name: str) -> str:
    """The nearest valid id. People should not have to rename their photographs."""
    return _cut(_UNSAFE.sub("_", name), MAX_ID_BYTES).strip().lstrip(".") or "_"


def label(option: str, value: str) -> str:
    """`guidance-2.5` or `aspect-16x9`. Other text is shortened, and a hash keeps it distinct."""
    text = value.replace(":", "x") if option == "aspect" else value
    text = re.sub("[:/]", "-", text) if option == "lora" else text
    if not re.fullmatch(r"[\w.+-]*\w", text) or len(text.encode()) > _LABEL_BYTES:
        words = _cut("-".join(re.findall(r"\w+", text)), _LABEL_BYTES).rstrip("-")
        text = f"{words}-{hashlib.sha256(value.encode()).hexdigest()[:6]}".lstrip("-")
    return f"{option}-{text}"


def _cut(text: str, size: int) -> str:
    return text.encode()[:size].decode(errors="ignore")
