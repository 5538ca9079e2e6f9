"""`emu-gen edit`: `generate --task x2i`."""

import argparse

from emu_gen.cli import generate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generate.add_arguments(parser, without=("task",))


def run(args: argparse.Namespace) -> int:
    return generate.run(args, "x2i")
