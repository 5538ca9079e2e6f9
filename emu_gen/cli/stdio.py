"""The standard streams. One that is closed or full must not cost the user a picture."""

import argparse
import contextlib
import errno
import io
import logging
import os
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

from emu_gen.errors import InputError
from emu_gen.io import files, windows
from emu_gen.io.terminal import printable
from emu_gen.io.text import decode_text
from emu_gen.messages import Message, as_flag

log = logging.getLogger("emu_gen")

_TEXTS = {"prompt": "the prompt", "negative_prompt": "the negative prompt"}
_PICTURES = {"image": "a reference", "mask": "the mask", "from": "the picture to replay"}


class Output:
    """Wraps standard output or standard error. A failed write is kept in `error`, not raised."""

    def __init__(self, stream: Any) -> None:
        """`stream` is None if the process was started with it closed."""
        self.error: OSError | None = None
        self._was_closed = stream is None
        self._stream = open(os.devnull, "w") if stream is None else stream  # noqa: SIM115, PTH123
        if isinstance(self._stream, io.TextIOWrapper):
            if windows.IS_WINDOWS and not os.environ.get("PYTHONIOENCODING"):
                # A pipe or a file would get the local code page, which lacks most letters.
                self._stream.reconfigure(encoding="utf-8", newline="\n")
            self._stream.reconfigure(errors="backslashreplace")  # for a terminal without Unicode

    def write(self, text: str) -> int:
        if self._was_closed:
            self.error = OSError(errno.EBADF, "it is closed")
        with self._catching():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._catching():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _catching(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            lost_reader = windows.IS_WINDOWS and error.errno == errno.EINVAL
            self.error = BrokenPipeError() if lost_reader else error
            # What is still buffered goes nowhere, or Python would fail on it again when it exits.
            with contextlib.suppress(OSError), open(os.devnull, "w") as null:  # noqa: PTH123
                os.dup2(null.fileno(), self._stream.fileno())


@contextlib.contextmanager
def guarded() -> Iterator[Output]:
    """Wraps both output streams, and yields standard output."""
    # A closed descriptor would go to the next file opened, and libraries would print into that.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    out: Any = Output(sys.stdout)
    err: Any = Output(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            yield out
        finally:
            out.flush()
            err.flush()


def output_is_lost() -> bool:
    return isinstance(sys.stdout, Output) and sys.stdout.error is not None


class _Notes(logging.Handler):
    """Says each thing once, however many requests it is true of."""

    def __init__(self) -> None:
        super().__init__()
        self._recent: deque[str] = deque(maxlen=100)

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        text = (
            record.msg.render(as_flag) if isinstance(record.msg, Message) else self.format(record)
        )
        if (note := printable(text)) not in self._recent:
            self._recent.append(note)
            tqdm.write(note, file=sys.stderr)  # above a progress bar, not through it


@contextlib.contextmanager
def showing_notes() -> Iterator[None]:
    """Prints what the library logs on standard error."""
    handler = _Notes()
    levels = {logger: logger.level for logger in map(logging.getLogger, ("emu_gen", "vq_decoder"))}
    for logger in levels:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.removeHandler(handler)
            logger.setLevel(level)


def piped_options(args: argparse.Namespace) -> dict[str, Any]:
    """The argument given as `-`, if there is one, with standard input as its value.

    Only the command line is looked at: in a config or a picture, `-` is text like any other.
    """
    given = {name: getattr(args, name, None) for name in _TEXTS | _PICTURES}
    piped = [
        name
        for name, value in given.items()
        for one in (value if isinstance(value, list) else [value])
        if one == "-"
    ]
    if not piped:
        return {}
    if len(piped) > 1:
        raise InputError("only one argument can be -, because standard input can be read only once")
    [name] = piped
    data = _read_input((_TEXTS | _PICTURES)[name])
    if name in _TEXTS:
        return {name: decode_text(data, "standard input").rstrip("\n")}
    return {name: [data if one == "-" else one for one in args.image] if name == "image" else data}


def _read_input(what: str) -> bytes:
    limit = files.TEXT_LIMIT
    if sys.stdin is not None and sys.stdin.isatty():
        keys = "Ctrl-Z on a line of its own" if windows.IS_WINDOWS else "Ctrl-D"
        log.info("Reading %s from standard input. End it with %s.", what, keys)
    try:
        data = b"" if sys.stdin is None else sys.stdin.buffer.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {what} from standard input: {error.strerror}") from None
    if not data:
        raise InputError(f"- reads {what} from standard input, which is empty")
    if len(data) > limit:
        raise InputError(f"standard input is larger than the limit of {limit // files.MIB} MiB")
    return data
