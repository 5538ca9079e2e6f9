"""The command to run instead, where a known model does not fit this machine."""

import argparse
import math
from collections.abc import Sequence

from emu_gen.checkpoint.remedies import Changes
from emu_gen.cli import arguments
from emu_gen.io import values
from emu_gen.io.terminal import shell_words
from emu_gen.messages import Option, as_flag
from emu_gen.tasks import TASKS

_TASKS = {"generate": "t2i", "batch": "t2i", "serve": "t2i", "edit": "x2i", "ask": "ask"}
# With these the user needs that very model, or has given a secret that must not be printed.
_NO_ADVICE = ("revision", "lora", "from", "api_key")
_USUAL_AREA = 1024 * 1024


def command_that_fits(args: argparse.Namespace, argv: Sequence[str]) -> str | None:
    """None unless the request is no larger than the usual one, by which models are judged."""
    if args.command not in _TASKS:
        return None
    from emu_gen.checkpoint.choices import best_instead
    from emu_gen.families.catalog import default_model, known_model

    given = arguments.gather(args)
    images = given.get("image", ())
    usual_task = "x2i" if images and args.command != "ask" else _TASKS[args.command]
    task = arguments.read(given, "task", values.one_of(TASKS), usual_task)
    size = math.prod(arguments.read(given, "size", values.size, (1, 1)))
    area = max(size, arguments.read(given, "area", values.area, 1))
    is_usual = area <= _USUAL_AREA and (isinstance(images, str) or len(images) <= 1)
    options = arguments.model_options(given)
    model = known_model(options.model or default_model(task))
    if model is None or not is_usual or given.keys() & _NO_ADVICE:
        return None
    if (remedy := best_instead(model, task, options)) is None:
        return None
    return shell_words("emu-gen", *_with_changes(argv, remedy.changes))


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
