"""The options that several commands share. Values stay text here: `Request` and
`ModelOptions` validate them, as they do for every other way in."""

import argparse
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from emu_gen import options, request
from emu_gen.cli import saved
from emu_gen.defaults import overlay
from emu_gen.io import values
from emu_gen.io.declarations import aliases_of, declared
from emu_gen.messages import Option, as_flag
from emu_gen.options import ModelOptions
from emu_gen.request import Request

_NOT_OPTIONS = ("command", "config")


def add_declared(group: Any, owner: type, names: Collection[str]) -> None:
    for name, one in declared(owner).items():
        if name in names:
            switch = {"action": argparse.BooleanOptionalAction}
            action = "append" if one.repeats else "store"
            kind = {"metavar": one.metavar, "action": action} if one.metavar else switch
            _add_flag(group, owner, name, one.help, **kind)


def _add_flag(group: Any, owner: type, name: str, help: str, **kind: Any) -> None:
    """Its aliases work too, and `--help` leaves them out."""
    added = group.add_argument(as_flag(Option(name)), help=help, **kind)
    for alias in (alias for alias, ours in aliases_of(owner).items() if ours == name):
        group.add_argument(as_flag(Option(alias)), dest=added.dest, help=argparse.SUPPRESS, **kind)


def add_model_arguments(
    parser: argparse.ArgumentParser, names: Collection[str] = options.OPTIONS
) -> None:
    """`names` are the ones that the command honours. It accepts no others."""
    add_declared(parser.add_argument_group("model"), ModelOptions, names)


def add_request_arguments(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    group = parser.add_argument_group(
        "request", "These defaults are Emu3.5-Image's. Other models, and howto, have their own."
    )
    if "image" not in without:
        _add_flag(
            group,
            Request,
            "images",
            "a reference; repeat for up to 3",
            action="append",
            metavar="FILE",
        )
    if "image" not in without and "mask" not in without:
        _add_flag(
            group,
            Request,
            "mask",
            "the part of the first reference that may change: white, or a hole in a copy",
            metavar="FILE",
        )
    add_declared(group, Request, [name for name in request.OPTIONS if name not in without])


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="options in YAML; flags win over it")
    parser.add_argument(
        "--json", action="store_true", default=None, help="one JSON object on standard output"
    )


def gather(args: argparse.Namespace) -> dict[str, Any]:
    """The options that are set: those that `emu-gen use` saved, then those of `--config`, then the
    flags. Unset flags must be None."""
    flags = {name: value for name, value in vars(args).items() if name not in _NOT_OPTIONS}
    from_file: dict[str, Any] = {}
    if getattr(args, "config", None) is not None:
        from emu_gen.cli.config import read_config

        from_file = read_config(values.path(args.config), flags)
    given = overlay(from_file, flags)
    return saved.fill_in(given, args) if args.command in saved.PLAIN_COMMANDS else given


def origin_of(args: argparse.Namespace, name: str) -> Path:
    """The folder that the paths within an option's value start from."""
    is_from_config = args.config is not None and getattr(args, name) is None
    return values.path(args.config).parent if is_from_config else Path()


def read(given: Mapping[str, Any], name: str, reader: values.Reader, default: Any = None) -> Any:
    """An option of the command's own."""
    return values.read_value(name, given[name], reader) if name in given else default


def model_options(given: Mapping[str, Any]) -> ModelOptions:
    return ModelOptions(**{name: given[name] for name in options.OPTIONS if name in given})


def request_options(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in request.OPTIONS if name in given}
