"""What `--tensor-parallel` means for the process that runs a command."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from emu_gen.cli import arguments
from emu_gen.io import torchrun, values
from emu_gen.parallel import last_resort


@contextmanager
def taking_part(args: argparse.Namespace) -> Iterator[None]:
    """Under torchrun only a group's first rank gets past this, so only it prints, writes or
    binds a port."""
    if hasattr(args, "tensor_parallel") and torchrun.launch() is not None:
        ranks = arguments.read(arguments.gather(args), "tensor_parallel", values.whole(1), 1)
        if ranks > 1:
            from emu_gen.parallel.launched import take_part

            take_part(ranks)
    with last_resort.for_a_command():
        yield
