"""Every error that emu-gen raises on purpose."""

from emu_gen.messages import Message, Option, Part


class EmuError(Exception):
    """The base of all our errors.

    The arguments are the parts of its `message`, which `str` gives in Python's spelling.
    """

    exit_code = 1

    @property
    def message(self) -> Message:
        return Message(*self.args)

    def __str__(self) -> str:
        return str(self.message)


class InputError(EmuError):
    """The caller's input is at fault."""

    exit_code = 2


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
