"""Text from a model or a file, made safe to print."""

import json
import re
import shlex
import sys
from typing import Any

from emu_gen.io import windows
from emu_gen.messages import Message, as_flag

# Control characters other than tab and line feed, the marks that reorder a line, and surrogates.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escapes control characters, as in `\\x1b`. Works on streamed pieces too."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def print_error(message: str) -> None:
    """Says on standard error why a command ends. Options are spelled as flags."""
    print(f"emu-gen: {printable(Message(message).render(as_flag))}", file=sys.stderr, flush=True)


def shell_words(*words: str) -> str:
    """A command, or a part of one, that the user can paste into this system's shell."""
    return " ".join(map(_quote_for_windows if windows.IS_WINDOWS else shlex.quote, words))


def _quote_for_windows(word: str) -> str:
    """cmd knows only double quotes. Both it and PowerShell read two inside them as one."""
    if re.fullmatch(r"[\w.:/\\=+-]+", word):
        return word
    doubled = re.sub(r'\\+(?="|\Z)', r"\g<0>\g<0>", word)  # a backslash would escape the quote
    return '"' + doubled.replace('"', '""') + '"'


def json_line(value: Any) -> str:
    """Escapes control characters, and leaves other non-ASCII text readable."""
    text = json.dumps(value, ensure_ascii=False)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
