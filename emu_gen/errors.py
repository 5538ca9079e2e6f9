"""Every error that emu-gen raises on purpose."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from emu_gen.messages import Message, Option, Part, as_flag

PYTHON_OPTIONS: set[str] = set()  # the fields of Request and ModelOptions, added by the package
_SWITCHES = {
    "--offload": "offload=True",
    "--no-compile": "compile=False",
    "--no-keep-size": "keep_size=False",
}
# Text in quotes or backticks is the user's own, or a whole command, and stays as it is.
_FLAG = re.compile(
    r"`[^`]*`|(?<!\w)'[^']*'|(?<![^\s(])(?P<flag>--[a-z]+(-[a-z]+)*)(?![\w/-]|\.\w)"
    r"( (?P<value>\d\w*|(int|fp|b?float)\d+|cpu|cuda|demo|auto)\b)?"
)
_in_command = False


@contextmanager
def naming_flags() -> Iterator[None]:
    """Within the block, on every thread, messages name the command's flags."""
    global _in_command
    before, _in_command = _in_command, True
    try:
        yield
    finally:
        _in_command = before


def spelled(message: str) -> str:
    """The message with each option named as its reader would write it."""
    if _in_command:
        return message
    return _FLAG.sub(_in_python, message).replace("use -n.", "make a request for each.")


def _in_python(found: re.Match[str]) -> str:
    flag, value = found["flag"] or "", found["value"]
    if flag in _SWITCHES:
        return found[0].replace(flag, _SWITCHES[flag])
    if (name := flag[2:].replace("-", "_")) not in PYTHON_OPTIONS:
        return found[0]
    if value is None:
        return name
    return f"{name}={value}" if value.isdecimal() else f'{name}="{value}"'


class EmuError(Exception):
    """The base of all our errors. The command line exits with 1.

    The arguments are the parts of its `message`, which `str` gives in Python's spelling.
    """

    @property
    def message(self) -> Message:
        return Message(*self.args)

    def __str__(self) -> str:
        return self.message.render(as_flag) if _in_command else spelled(str(self.message))


class InputError(EmuError):
    """The caller's input is at fault. The command line exits with 2."""


class OptionError(InputError):
    """One option has a bad value. `option` is its name in Python, such as `top_k`."""

    def __init__(self, option: str, *cause: Part) -> None:
        super().__init__(option, *cause)
        self.option, self.cause = option, Message(*cause)

    @property
    def message(self) -> Message:
        return Message(Option(self.option), ": ", self.cause)


class PromptError(InputError):
    """The prompt is empty, or is not text."""


class CheckpointError(InputError):
    """A model, VQ network or vocabulary is missing, damaged or of another kind."""


class TooLongError(PromptError):
    """The prompt and the output do not fit the model's positions."""


class StreamError(InputError):
    """A token stream breaks the grammar. `position` counts tokens from 0, `row` rows from 1."""

    def __init__(self, cause: str, position: int, row: int | None = None) -> None:
        super().__init__(cause, position, row)
        self.cause, self.position, self.row = cause, position, row

    @property
    def message(self) -> Message:
        row = "" if self.row is None else f", row {self.row}"
        return Message(f"token {self.position}{row}: {self.cause}")


class DoesNotFitError(InputError):
    """The checks before loading show that the memory or the disk is too small."""


class OutOfMemoryError(EmuError):
    """Memory ran out while working."""


class DecodeError(EmuError):
    """The VQ step failed. `tokens` is the answer so far, which `emu-gen decode` can render."""

    def __init__(self, message: Part, tokens: list[int]) -> None:
        super().__init__(message, tokens)
        self.tokens = tokens

    @property
    def message(self) -> Message:
        return Message(self.args[0])
