"""The command to run instead, where a model does not fit this machine."""

import argparse
import math
from collections.abc import Sequence

from emu_gen.checkpoint.remedies import Changes, ModelDoesNotFitError
from emu_gen.cli import arguments
from emu_gen.errors import DoesNotFitError
from emu_gen.io import values
from emu_gen.io.terminal import shell_words
from emu_gen.messages import Option, as_flag

_COMMANDS = ("generate", "edit", "ask", "batch", "serve")
_TIED_TO_A_MODEL = ("from", "adapter", "lag")  # Another model might refuse these.
_USUAL_AREA = 1024 * 1024


def with_command(
    error: ModelDoesNotFitError, args: argparse.Namespace, argv: Sequence[str]
) -> DoesNotFitError:
    """Adds the error's remedy as a whole command, unless that would print a secret, or the request
    is larger than the usual one, by which a known model is judged before its files are read."""
    if error.remedy is None or args.command not in _COMMANDS:
        return error
    given = arguments.gather(args)
    images = given.get("image", ())
    size = math.prod(arguments.read(given, "size", values.size, (1, 1)))
    area = max(size, arguments.read(given, "area", values.area, 1))
    if area > _USUAL_AREA or (isinstance(images, list) and len(images) > 1) or "api_key" in given:
        return error
    if "model" in error.remedy.changes and given.keys() & _TIED_TO_A_MODEL:
        return error
    command = shell_words("emu-gen", *_with_changes(argv, error.remedy.changes))
    saving = " `emu-gen use` saves such a choice for every command."
    return DoesNotFitError(error.message, saving, f"\nThis fits: {command}")


def _with_changes(argv: Sequence[str], changes: Changes) -> list[str]:
    """Each change replaces the flag of its name. --size replaces --aspect too."""
    replaced, added = argparse.ArgumentParser(add_help=False, allow_abbrev=False), []
    for name, value in changes.items():
        added.append(flag := as_flag(Option(name)))
        if value is not True:
            added.append(str(value))
            replaced.add_argument(flag)
    if "size" in changes:
        replaced.add_argument("--aspect")
    end = argv.index("--") if "--" in argv else len(argv)
    return [*replaced.parse_known_args(argv[:end])[1], *added, *argv[end:]]
