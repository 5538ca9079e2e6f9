"""Bytes to text, in whichever encoding an editor or a spreadsheet saved them."""

import codecs
import logging
import re

from emu_gen.errors import InputError

log = logging.getLogger("emu_gen")

_BOMS = (  # UTF-32's little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# euc_kr is the everyday part of cp949. The whole would also take Japanese and Chinese bytes.
_CODE_PAGES = ["gb18030", "cp932", "euc_kr", "cp950", "cp874", *(f"cp125{n}" for n in "01356")]


def decode_text(data: bytes, name: str) -> str:
    encoding = _unicode_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8" or _is_mostly_utf8(data):
            raise InputError(
                f"{name} is no text file, or is damaged at byte {error.start}. Save it as UTF-8."
            ) from None
        text = _decode_legacy(data, name)
    if "\0" in text:
        raise InputError(f"{name} is no text file. Save it as plain text, in UTF-8.")
    # Files joined with `cat` keep each part's mark. CR CR LF is CRLF written in Windows' text mode.
    return re.sub(r"\r\r\n|\r\n?", "\n", text).lstrip("\ufeff").replace("\n\ufeff", "\n")


def _unicode_encoding(data: bytes) -> str:
    for mark, encoding in _BOMS:
        if data.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows by the zero half of its spaces, line ends and Latin letters.
    if not (zeros := data.count(0)):
        return "utf-8"
    is_clean = not re.search("[\x01-\x08\x0e-\x1a\ufffd]", data.decode(errors="replace"))
    if is_clean and zeros * 10 < len(data):  # a stray NUL in UTF-8
        return "utf-8"

    def evidence(encoding: str) -> tuple[int, int]:
        """Blanks come first, since the commonest Chinese character, turned round, is an N."""
        text = data.decode(encoding, errors="replace")
        return sum(map(text.count, " \r\n")), len(text.encode("ascii", errors="ignore"))

    return max("utf-16-le", "utf-16-be", key=evidence)


def _is_mostly_utf8(data: bytes) -> bool:
    """Then a code page would garble the whole file to explain one bad byte."""
    text = data.decode(errors="replace")
    bad = text.count("\ufffd")
    good = len(text) - len(text.encode("ascii", errors="ignore")) - bad
    return data.startswith(codecs.BOM_UTF8) or good > 2 * bad


def _decode_legacy(data: bytes, name: str) -> str:
    # Western text has its accents and quotes one or two at a time, and detectors misjudge it when
    # it is short. Other scripts come in runs.
    encoding = "cp1252"
    high = sum(len(run) for run in re.findall(rb"[\x80-\xff]+", data))
    in_runs = sum(len(run) for run in re.findall(rb"[\x80-\xff]{3,}", data))
    if 4 * in_runs > high or re.search(rb"[\x81\x8d\x8f\x90\x9d]", data):  # cp1252 lacks these
        import charset_normalizer

        best = charset_normalizer.from_bytes(data, cp_isolation=[*_CODE_PAGES, "cp1252"]).best()
        if best is None:
            raise InputError(f"{name} is in an unknown encoding. Save it as UTF-8.")
        encoding = best.encoding
    text = data.decode(encoding, errors="replace")
    sample = re.search(r"\S{0,12}[^\0-\x7f]\S{0,12}", text)
    log.warning(
        "%s is not UTF-8, and was read as %s. If %r looks wrong, save the file as UTF-8.",
        *(name, encoding, sample[0] if sample else text[:24]),
    )
    return text
