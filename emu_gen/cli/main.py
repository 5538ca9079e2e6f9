"""The `emu-gen` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from emu_gen import __version__
from emu_gen.cli.notes import showing_notes
from emu_gen.cli.ranks import on_rank_0
from emu_gen.errors import EmuError, InputError
from emu_gen.io.terminal import printable

COMMANDS = {
    "generate": "make a picture, or a story with pictures",
    "edit": "change a picture, or combine up to three",
    "ask": "answer a question, about pictures too, in text",
    "serve": "serve the OpenAI Images API and a web page",
    "batch": "make many prompts from a file, resumably, on one machine or many",
    "check": "see whether a model is complete and a request fits this machine",
    "convert": "save a quantised copy of a model",
    "bench": "measure speed and memory beside the baseline",
    "info": "show the settings stored in a picture",
    "parse": "check a token stream and list its segments",
    "encode": "turn a picture into a token stream",
    "decode": "turn a token stream or a story file into pictures",
}
INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="emu-gen",
        description="Make and edit pictures with BAAI's Emu3.5.",
        epilog='To try it with no download: emu-gen generate "a red circle" --model demo',
    )
    parser.add_argument("--version", action="version", version=f"emu-gen {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, text in COMMANDS.items():
        # No abbreviations: a later option would break the scripts that use them.
        command = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        if argv[:1] == [name]:
            importlib.import_module(f"emu_gen.cli.{name}").add_arguments(command)
    args, extra = parser.parse_known_args(argv or ["--help"])
    if extra:
        is_word = "prompt" in args and not extra[0].startswith("-")
        remedy = "Put the prompt in quotes" if is_word else f"See `emu-gen {args.command} --help`"
        raise InputError(f"unexpected argument {extra[0]}. {remedy}.")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a terminal that lacks a script still works
            stream.reconfigure(errors="backslashreplace")
    try:
        with showing_notes():
            args = _parse(list(sys.argv[1:] if argv is None else argv))
            with on_rank_0(args):
                return int(importlib.import_module(f"emu_gen.cli.{args.command}").run(args))
    except EmuError as error:
        print(f"emu-gen: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("emu-gen: interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # as after `| head`. Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
