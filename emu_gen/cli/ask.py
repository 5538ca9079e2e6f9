"""`emu-gen ask`: an answer in which no image can start."""

import argparse

from emu_gen.cli import generate
from emu_gen.io.declarations import declared
from emu_gen.request import Request

_PICTURE_OPTIONS = [name for name, one in declared(Request).items() if one.pictures_only]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generate.add_arguments(parser, ("task", "pictures", "mask", *_PICTURE_OPTIONS))


def run(args: argparse.Namespace) -> int:
    return generate.run(args, "ask")
