"""Bytes to text, in whichever encoding an editor or a spreadsheet saved them."""

import logging
import re

from emu_gen.errors import InputError

log = logging.getLogger("emu_gen")

# With all of its encodings to choose from, chardet garbles short Western text.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1255", "cp1256", "cp874"),
    *("gb18030", "big5", "cp932", "cp949"),
)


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
            *(name, used, next(re.finditer(r"\S{0,12}[^\0-\x7f]\S{0,12}", text))[0]),
        )
    # Files joined with `cat` keep each part's mark. CR CR LF is CRLF written in Windows' text mode.
    return re.sub(r"\r\r\n|\r\n?", "\n", text).lstrip("\ufeff").replace("\n\ufeff", "\n")


def _detect(data: bytes) -> str:
    import chardet

    # chardet reads the first letters as a file signature: "BMW" would be a bitmap.
    sample = re.sub(rb"\A[A-Z]{2}", b"  ", data)
    found = chardet.detect(
        sample, include_encodings=_ENCODINGS, max_bytes=len(data) + 1, compat_names=False
    )
    # It names no encoding for text with control characters, which a model's answer can hold.
    return found["encoding"] or "utf-8"
