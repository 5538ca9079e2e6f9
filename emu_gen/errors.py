"""Every error that emu-gen raises on purpose."""


class EmuError(Exception):
    """The base of all our errors. The command line exits with 1."""


class InputError(EmuError):
    """The caller's input is at fault. The command line exits with 2."""


class OptionError(InputError):
    """One option has a bad value. `option` is its name in Python, such as `top_k`."""

    def __init__(self, option: str, cause: str) -> None:
        super().__init__(option, cause)
        self.option, self.cause = option, cause

    def __str__(self) -> str:
        dashes = "-" if len(self.option) == 1 else "--"
        return f"{dashes}{self.option.replace('_', '-')}: {self.cause}"


class CheckpointError(InputError):
    """A model, VQ network or vocabulary is missing, damaged or of another kind."""


class StreamError(InputError):
    """A token stream breaks the grammar. `position` counts tokens from 0, `row` rows from 1."""

    def __init__(self, cause: str, position: int, row: int | None = None) -> None:
        super().__init__(cause, position, row)
        self.cause, self.position, self.row = cause, position, row

    def __str__(self) -> str:
        row = "" if self.row is None else f", row {self.row}"
        return f"token {self.position}{row}: {self.cause}"


class DoesNotFitError(InputError):
    """The checks before loading show that the memory or the disk is too small."""


class OutOfMemoryError(EmuError):
    """Memory ran out while working."""


class DecodeError(EmuError):
    """The VQ step failed. `tokens` is the answer so far, which `emu-gen decode` can render."""

    def __init__(self, message: str, tokens: list[int]) -> None:
        super().__init__(message, tokens)
        self.message, self.tokens = message, tokens

    def __str__(self) -> str:
        return self.message
