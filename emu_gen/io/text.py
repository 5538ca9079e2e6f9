"""Bytes to text, in whichever encoding an editor or a spreadsheet saved them."""

import logging
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from emu_gen.errors import InputError
from emu_gen.messages import Message, Option

log = logging.getLogger("emu_gen")

_DOUBLE_BYTE = ("gb18030", "big5", "cp932", "cp949")
# With all of its encodings to choose from, chardet garbles short Western text.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1255", "cp1256", "cp874"),
    *_DOUBLE_BYTE,
)
_UTF_16 = re.compile(rb"\A(\xff\xfe|\xfe\xff)|\0")

Key = TypeVar("Key")


def decode_text(data: bytes, name: str, encoding: str | None = None) -> str:
    """The text with no byte order mark and with `\\n` for every line end."""
    used = encoding or _detect(data)
    try:
        text = data.decode(used)
    except UnicodeError as error:
        raise InputError(
            f"{name} is no text file in {used}, or is damaged at byte "
            f"{getattr(error, 'start', 0)}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise InputError(f"{name} is no text file. Save it as plain text, in UTF-8.")
    if not (encoding or used.startswith("utf") or text.isascii()):
        log.warning(
            "%s is not UTF-8, and was read as %s. If %r looks wrong, save the file as UTF-8, or "
            "give --encoding for a prompt file.",
            *(name, used, _first_foreign(text)),
        )
    # Files joined with `cat` keep each part's mark. CR CR LF is CRLF written in Windows' text mode.
    return re.sub(r"\r\r\n|\r\n?", "\n", text).lstrip("\ufeff").replace("\n\ufeff", "\n")


def guess_encodings(contents: Mapping[Key, bytes], name: str) -> dict[Key, str]:
    """One guess for all the files of a set that are not Unicode, and one note that names the set.

    A file of a few words is too short to be judged alone. Unicode files get no entry.
    """
    as_utf_8 = {
        key: _decoded(data, "utf-8") for key, data in contents.items() if not _UTF_16.search(data)
    }
    if not (keys := [key for key, text in as_utf_8.items() if text is None]):
        return {}
    joined = b"\n".join(contents[key] for key in keys)
    if (used := _detect(joined)).startswith("utf"):  # `decode_text` reports the damaged ones
        return dict.fromkeys(keys, used)
    if used in _DOUBLE_BYTE:
        # Such a text can be valid UTF-8 by chance. It then has none of the East Asian letters and
        # marks, from U+2000 on, that it would have if it had been saved as UTF-8.
        keys += [
            key
            for key, text in as_utf_8.items()
            if text and "\x7f" < max(text) < "\u2000" and _decoded(contents[key], used)
        ]
    log.warning(
        Message(
            f"{name}: text that is not UTF-8 was read as {used}, in {len(keys):,} of "
            f"{len(contents):,} files. If {_first_foreign(joined.decode(used, 'replace'))!r} looks "
            "wrong, save them as UTF-8, or give ",
            Option("encoding"),
            ".",
        )
    )
    return dict.fromkeys(keys, used)


def _decoded(data: bytes, encoding: str) -> str | None:
    try:
        return data.decode(encoding)
    except UnicodeError:
        return None


def _first_foreign(text: str) -> str:
    """The first word that is not ASCII, by which a reader can tell whether a guess is right."""
    return next(re.finditer(r"\S{0,12}[^\0-\x7f]\S{0,12}", text))[0]


def _detect(data: bytes) -> str:
    import chardet

    # chardet reads the first letters as a file signature: "BMW" would be a bitmap.
    sample = re.sub(rb"\A[A-Z]{2}", b"  ", data)
    options: dict[str, Any] = {"max_bytes": len(data) + 1, "compat_names": False}
    found = chardet.detect(sample, include_encodings=_ENCODINGS, **options)
    # English with a few accents scores alike in these two. Central European text scores over
    # twice as high in its own.
    if found["encoding"] == "cp1250":
        western = chardet.detect(sample, include_encodings=["cp1252"], **options)
        if western["encoding"] == "cp1252" and 2 * western["confidence"] > found["confidence"]:
            found = western
    # It names no encoding for text with control characters, which a model's answer can hold.
    return found["encoding"] or "utf-8"
