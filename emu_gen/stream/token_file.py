"""Streams in files: a JSON list, separated ids, `.npy`, or the spelled-out form."""

import io
import json
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

from emu_gen.errors import InputError, StreamError
from emu_gen.io import files
from emu_gen.io.text import decode_text
from emu_gen.messages import Message
from emu_gen.stream import spelling
from emu_gen.stream.parser import Parser, Segment
from emu_gen.stream.tokenizer import Tokenizer
from emu_gen.stream.vocabulary import Vocabulary

LIMIT = 64 * files.MIB
SUFFIXES = (".json", ".npy", ".txt")

_FORMS = "Give a JSON list of ids, ids between commas or spaces, .npy, or the spelled-out form."
_ITEM = re.compile(r'"[^"\n]{0,40}"|[^\s,;]+')
_NUMBER = re.compile(r"[+-]?\d{1,20}(\.\d{0,30})?([eE][+-]?\d{1,2})?", re.ASCII)


def read_segments(
    data: bytes,
    name: str,
    vocabulary: Vocabulary,
    tokenizer: Tokenizer | None = None,
    *,
    partial: bool = False,
) -> list[Segment]:
    """The content tells the form. With `partial`, the stream and the file may be cut off."""
    if data.startswith(b"\x93NUMPY"):
        ids = _from_npy(data, name)
    elif data.startswith((b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"RIFF")):
        what = "a zip archive, as .pt and .npz files are" if data[:2] == b"PK" else "a picture"
        raise InputError(f"{name} is {what}, not a token stream. {_FORMS}")
    elif name.lower().endswith(".pb"):
        raise InputError(f"{name} is a story file, not a token stream. `decode` unpacks it.")
    elif spelling.is_spelled(text := decode_text(data, name, _utf_16(data)).strip()):
        tokenizer = tokenizer or Tokenizer.of_bytes()
        ids = spelling.unspell(text, vocabulary, tokenizer)
    else:
        ids = _from_text(text, name, partial)
    if not ids:
        raise InputError(f"{name} holds no tokens. {_FORMS}")
    parser = Parser(vocabulary, tokenizer)
    try:
        for token in ids:
            parser.push(token)
        parser.salvage() if partial else parser.finish()
    except StreamError as error:
        raise StreamFileError(name, error, parser.grammar.position == len(ids)) from None
    return parser.segments


class StreamFileError(StreamError):
    """`cut_off` says that every token was in place, and the stream stopped too soon."""

    def __init__(self, name: str, error: StreamError, cut_off: bool) -> None:
        super().__init__(error.cause, error.position, error.row)
        self.args = (name, error, cut_off)
        self.name, self.cut_off = name, cut_off

    @property
    def message(self) -> Message:
        can_salvage = self.cut_off and (self.row or 0) > 1
        remedy = ". `decode --partial` renders the finished rows." if can_salvage else ""
        return Message(f"{self.name}: ", super().message, remedy)


def write_tokens(
    path: Path, ids: Sequence[int], vocabulary: Vocabulary, tokenizer: Tokenizer | None = None
) -> None:
    """`.npy`, the spelled-out form for `.txt`, and otherwise a bare JSON list."""
    if path.suffix.lower() == ".npy":
        import numpy as np

        np.save(out := io.BytesIO(), np.array(ids, dtype=np.int64))
        data = out.getvalue()
    elif path.suffix.lower() == ".txt":
        data = f"{spelling.spell(ids, vocabulary, tokenizer or Tokenizer.of_bytes())}\n".encode()
    else:
        data = f"{json.dumps(list(ids))}\n".encode()
    files.write_whole(path, data)


def _utf_16(data: bytes) -> str | None:
    """chardet tells the byte order of unmarked UTF-16 by its letters, and a stream has few."""
    return json.detect_encoding(data) if b"\0" in data[:2] else None


def _from_npy(data: bytes, name: str) -> list[int]:
    import numpy as np

    try:
        array = np.load(io.BytesIO(data), allow_pickle=False)
    except Exception:  # a damaged header raises many kinds
        has_objects = b"'|O'" in data.partition(b"\n")[0]  # the header's name for their dtype
        cause = "holds Python objects" if has_objects else "is damaged or cut off"
        raise InputError(f"{name} {cause}. Save the ids again, as an integer array.") from None
    if sum(side > 1 for side in array.shape) > 1:
        raise InputError(f"{name} has the shape {array.shape}. Save one stream, as one row of ids.")
    # Half precision cannot hold an id, so whole numbers in it are rounded ones.
    is_float = array.dtype.kind == "f" and array.dtype.itemsize >= 4
    if is_float and (np.abs(array) < 2**24).all() and (array == np.rint(array)).all():
        array = array.astype(np.int64)
    if array.dtype.kind not in "iu":
        raise InputError(f"{name} holds {array.dtype} values. Save the ids as an integer array.")
    return list(array.ravel().tolist())


def _from_text(text: str, name: str, partial: bool) -> list[int]:
    start, end = len(text) - len(text.lstrip("[ \t\n")), len(text.rstrip("] \t\n"))
    opened, closed = text.count("[", 0, start), text.count("]", end)  # a batch of one has two
    if opened and not closed and partial:
        end = len(text.rstrip("0123456789"))  # the last id may have lost digits
    elif opened > closed and "]" not in text[start:end]:
        raise InputError(
            f"{name} is cut off: the list is not closed. `decode --partial` renders what is there."
        )
    elif opened < closed:
        end = len(text)
    if not opened and (grouped := _thousands_mark(text)):
        raise InputError(f"{name}: {grouped!r} could be one id or two. Save ids as plain digits.")
    ids = []
    for found in _ITEM.finditer(text, start, end):
        item = found[0]
        token = int(item) if len(item) < 20 and item.isdecimal() else _other_number(item)
        if token is None:
            line = text.count("\n", 0, found.start()) + 1
            if opened and item.endswith("]"):
                raise InputError(f"{name}, line {line}: more follows the list. Give one stream.")
            raise InputError(f"{name}, line {line}: {item[:40]!r} is no id. {_FORMS}")
        ids.append(token)
    return ids


def _thousands_mark(text: str) -> str | None:
    """An id that a spreadsheet has grouped, which would pass for two text ids."""
    for mark, stronger in ((",", ";\t"), (" \xa0\u202f", ",;\t")):
        grouped = rf"\d{{1,3}}[{mark}]\d{{3}}"
        if not (found := re.search(rf"(?<!\d){grouped}(?!\d)", text)):
            continue
        other_lines = re.sub(rf"(?m)^{grouped}$", "", text)
        is_column = "\n" in text and not re.search(rf"[{mark}]\d", other_lines)
        if is_column or re.search(rf"\d[{stronger}] ?\d", text):
            return found[0]
    return None


def _other_number(item: str) -> int | None:
    """An id in quotes, or written as a float, as pandas and numpy.savetxt do."""
    if len(item) > 2 and item[0] == item[-1] == '"':
        item = item[1:-1].strip()
    if not _NUMBER.fullmatch(item):
        return None
    number = Decimal(item)
    is_rounded = int(number.as_tuple().exponent) > 0  # a spreadsheet's 1.52E+05 has lost digits
    return int(number) if number == int(number) and not is_rounded else None
