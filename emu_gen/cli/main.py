"""The `emu-gen` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import signal
import sys
import textwrap
from collections.abc import Sequence
from typing import NoReturn

from emu_gen import __version__
from emu_gen.checkpoint.remedies import ModelDoesNotFitError
from emu_gen.cli import arguments, mistakes, stdio
from emu_gen.cli.other_model import with_command
from emu_gen.errors import EmuError, InputError
from emu_gen.io import torchrun, values
from emu_gen.io.signals import sigterm_as_interrupt
from emu_gen.io.terminal import print_error
from emu_gen.parallel import forced_exit

COMMANDS = {
    "generate": "make a picture, or a story with pictures",
    "edit": "change a picture, or combine up to three",
    "ask": "answer a question, about pictures too, in text",
    "serve": "serve the OpenAI Images API and a web page",
    "batch": "make many prompts from a file, resumably, on one machine or many",
    "score": "measure how likely the model finds a picture, given a prompt",
    "train": "fine-tune a model on your pictures, edit pairs or stories",
    "distill": "train an adapter with which a model draws several rows at once",
    "use": "choose the model that suits this machine, and save it for the other commands",
    "models": "list the known models, and the options that fit each on this machine",
    "check": "see whether a model is complete and a request fits this machine",
    "convert": "save a quantised copy of a model",
    "bench": "measure speed and memory beside the baseline",
    "info": "show the settings stored in a picture",
    "parse": "check a token stream and list its segments",
    "encode": "turn a picture, or a folder of them, into token streams",
    "decode": "turn a token stream or a story file into pictures",
}
_EXAMPLES = {
    "generate": [
        '"a red circle" --model demo -o circle.png',
        '"a fox in the snow" --aspect 16:9 -n 4 --seed 7',
        '"a fox finds a friend" --task story -o tale',
        "--from circle.png --guidance 2",
    ],
    "edit": [
        '"make the circle green" --image circle.png --model demo',
        '"put the cat on the sofa" --image sofa.jpg --image cat.jpg',
    ],
    "ask": ['"what is in the picture" --image circle.png --model demo'],
    "serve": ["--model demo", "--quantize int8 --port 9000"],
    "batch": ["prompts.txt -o pictures --model demo"],
    "use": ["", "u0-4b --quantize int4", "--show"],
    "models": ["--json"],
    "score": ['circle.png --prompt "a red circle" --model demo'],
    "train": ["my-pictures -o my-style --model u0-4b", "edits/metadata.csv -o my-edit --steps 500"],
    "distill": ["--model demo --lag 2 -o lag-2", "prompts.txt --model u0-4b --lag 4 -o lag-4"],
    "check": ["--quantize int4 --size 1024x1024", "--model demo --self-test"],
    "convert": ["--quantize int8 -o emu-int8", "--quantize int4 --calibrate -o emu-int4"],
    "bench": ["--shape medium --only passes,vq"],
    "info": ["circle.png"],
    "parse": ["tokens.json --model demo"],
    "encode": ["circle.png -o tokens.json --model demo", "photos -o tokens --area 512x512"],
    "decode": ["tokens.json -o circle.png --model demo"],
}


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
            _add_examples(command, _EXAMPLES.get(name, []))
    args, extra = parser.parse_known_args(argv or ["--help"])
    if extra:
        advice = mistakes.advice(commands.choices[args.command], args, extra)
        raise InputError(f"unexpected argument {extra[0]}. {advice}")
    return args


def _add_examples(command: argparse.ArgumentParser, examples: Sequence[str]) -> None:
    if examples:
        lines = ["examples:", *(f"  {command.prog} {example}".rstrip() for example in examples)]
        command.formatter_class = argparse.RawDescriptionHelpFormatter
        command.description = textwrap.fill(command.description or "", 78)
        command.epilog = "\n".join([textwrap.fill(command.epilog or "", 78), "", *lines]).lstrip()


def main(argv: Sequence[str] | None = None) -> int:
    with stdio.guarded() as out, sigterm_as_interrupt() as stop:
        try:
            status = _run(list(sys.argv[1:] if argv is None else argv))
        except EmuError as error:
            print_error(error.message)
            return error.exit_code
        except KeyboardInterrupt:
            print_error("terminated" if stop.number == signal.SIGTERM else "interrupted")
            return stop.exit_code
        out.flush()
        if out.error is None:
            return status
        if not isinstance(out.error, BrokenPipeError):  # `| head` has all that it wanted
            print_error(f"cannot write to standard output: {str(out.error.strerror).lower()}")
        return status or 1


def _run(argv: Sequence[str]) -> int:
    with stdio.showing_notes():
        args = _parse(argv)
        _continue_only_on_rank_0(args)
        with forced_exit.always():
            try:
                return int(importlib.import_module(f"emu_gen.cli.{args.command}").run(args))
            except ModelDoesNotFitError as error:
                raise with_command(error, args, argv) from None


def _continue_only_on_rank_0(args: argparse.Namespace) -> None:
    """Under torchrun only rank 0 runs the command, so only it prints, writes or binds a port."""
    if hasattr(args, "tensor_parallel") and torchrun.launch() is not None:
        ranks = arguments.read(arguments.gather(args), "tensor_parallel", values.whole(1), 1)
        if ranks > 1:
            from emu_gen.parallel.launch import follow_unless_rank_0

            follow_unless_rank_0(ranks)
