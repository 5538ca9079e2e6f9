"""`emu-gen ask`: an answer in which no image can start."""

import argparse

from emu_gen.cli import generate
from emu_gen.request import Request

_CODE_OPTIONS = ("top_k", "top_p", "temperature", "window")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generate.add_arguments(parser, ("task", "pictures", *Request.IMAGE_ONLY, *_CODE_OPTIONS))


def run(args: argparse.Namespace) -> int:
    return generate.run(args, "ask")
