"""Reading files as people save them, and writing files whole or not at all."""

import codecs
import contextlib
import errno
import itertools
import logging
import os
import re
import secrets
import shutil
import time
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from emu_gen.errors import EmuError, InputError

log = logging.getLogger("emu_gen")

MIB = 1024 * 1024
TEXT_LIMIT = 64 * MIB
PARTIAL_FILES = ".emu-gen-*.part"  # all that `kill -9` can leave behind in the middle of a write

_STEM_BYTES = 60
_BOMS = (  # UTF-32's little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CODE_PAGES = ["gb18030", "cp932", "cp949", "cp950", "cp874", *(f"cp125{n}" for n in "01356")]


def write_whole(path: Path, data: bytes) -> None:
    """A reader sees the old content or the new, never a part. Parent folders are created."""
    with _writing(path):
        if _is_device(path):
            path.write_bytes(data)
            return
        with _partial_file(path) as (partial, target):
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            with contextlib.suppress(OSError):  # a new file, or a disk without permissions
                shutil.copymode(target, partial)
            partial.replace(target)


def check_writable(path: Path) -> None:
    """Raises now what `write_whole` would raise later. Creates the parent folders, and no file."""
    with _writing(path):
        if not _is_device(path):
            with _partial_file(path):
                pass


def _is_device(path: Path) -> bool:
    """Such as /dev/null or a pipe, which a rename would destroy."""
    return path.exists() and not path.is_file() and not path.is_dir()


@contextlib.contextmanager
def _partial_file(path: Path) -> Iterator[tuple[Path, Path]]:
    """An empty file beside the one that `path` leads to, and that one."""
    target = Path(os.path.realpath(path))  # a symlink stays one
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR)) from None
    with contextlib.suppress(FileNotFoundError):
        target.stat()  # fails on a name that is too long, and on a loop of links
        if target.is_dir():
            raise OSError(errno.EISDIR, "it is a folder")
        if not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, "it is read-only")
    # Not tempfile, whose files only their owner can read. The name is short whatever the target's.
    partial = target.with_name(PARTIAL_FILES.replace("*", secrets.token_hex(8)))
    partial.touch(exist_ok=False)
    try:
        yield partial, target
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise EmuError(f"cannot write {path}: the disk is full. Free some space.") from error
        raise InputError(f"cannot write {path}: {_cause(error)}. Choose another path.") from error


def _cause(error: OSError) -> str:
    if error.errno == errno.ENOTDIR:
        return "a part of the path is a file, not a folder"
    cause = error.strerror or str(error)
    return cause[:1].lower() + cause[1:]


def fresh_path(folder: Path, text: str, suffix: str) -> Path:
    """An unused name such as `a-red-fox-20260314-091502-3fa9c1.png`. Nothing is created.

    The random part keeps processes apart with no placeholder that a failed run would leave.
    """
    stem = f"{_slug(text)}-{time.strftime('%Y%m%d-%H%M%S')}".lstrip("-")
    while os.path.lexists(path := folder / f"{stem}-{secrets.token_hex(3)}{suffix}"):
        pass
    return path


def _slug(text: str) -> str:
    """Letters, digits and their marks, in any script: the vowels of Hindi and Thai are marks."""
    letters = unicodedata.normalize("NFKC", text[:1000]).lower().replace("\ufe0f", "")
    runs = itertools.groupby(letters, lambda letter: unicodedata.category(letter)[0] in "LNM")
    slug = "-".join("".join(run) for is_word, run in runs if is_word)
    short = slug.encode()[:_STEM_BYTES].decode(errors="ignore")
    whole_words = short.rpartition("-")[0]
    return whole_words if short != slug and len(whole_words) > len(short) // 2 else short.strip("-")


def read_bytes(path: Path, limit: int = TEXT_LIMIT) -> bytes:
    """Also from a pipe, whose size shows only by reading it."""
    too_large = InputError(f"{path} is larger than the limit of {limit / MIB:.4g} MiB")
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise too_large
            blocks, size = [], 0
            while block := file.read(MIB):
                blocks.append(block)
                if (size := size + len(block)) > limit:
                    raise too_large
            return b"".join(blocks)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Give a file.") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {_cause(error)}") from error
    except ValueError:  # a NUL in the name
        raise InputError(f"{str(path)!r} is no valid path") from None


def read_text(path: Path, limit: int = TEXT_LIMIT) -> str:
    """The text with no byte order mark and with `\\n` for every line end."""
    return decode_text(read_bytes(path, limit), str(path))


def decode_text(data: bytes, name: str) -> str:
    encoding = _unicode_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8" or b"\0" in data or _is_mostly_utf8(data):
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
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if even == odd:
        return "utf-8"
    for encoding in ("utf-16-le", "utf-16-be"):  # line ends decide: Chinese has zero halves too
        lines = data.decode(encoding, errors="replace")
        if "\n" in lines and "\u0a00" not in lines:
            return encoding
    likely = "utf-16-le" if odd > even else "utf-16-be"
    return likely if max(even, odd) * 20 >= len(data) else "utf-8"  # a stray NUL is no sign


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
