"""`emu-gen distill`: train an adapter that wins back what decoding with a lag loses."""

import argparse
from functools import partial

from emu_gen.cli import arguments, batch, train
from emu_gen.errors import OptionError
from emu_gen.io import values
from emu_gen.training.options import DISTILL_OPTIONS, DistillOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        metavar="PROMPTS",
        help="a prompt file as for batch, whose rows may be edits (default: built-in prompts)",
    )
    parser.add_argument("-o", "--output", metavar="DIR", help="becomes the adapter")
    batch.add_prompt_file_arguments(parser)
    arguments.add_declared(parser.add_argument_group("training"), DistillOptions, DISTILL_OPTIONS)
    train.add_base_arguments(parser, "compile")


def run(args: argparse.Namespace) -> int:
    given = arguments.gather(args)
    options = DistillOptions(**{name: given[name] for name in DISTILL_OPTIONS if name in given})
    if options.lag is None and not given.get("lora"):
        raise OptionError("lag", "is required. `emu-gen bench --only lags` helps to choose one.")
    model, folder = train.read_base_and_output(given)
    prompts = arguments.read(given, "file", values.named_path)
    for name in ("column", "keep", "encoding"):
        if name in given and prompts is None:
            raise OptionError(name, "applies to a prompt file, and none is given")
    rows = batch.row_options(given)

    from emu_gen.training.distilling import plan_distilling

    make_plan = partial(plan_distilling, prompts, rows, folder, model, options)
    return train.run_plan(make_plan, folder, given)
