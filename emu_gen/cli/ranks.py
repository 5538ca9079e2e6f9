"""What `--tensor-parallel` means for the process that runs a command."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from emu_gen.cli import arguments
from emu_gen.io import torchrun, values
from emu_gen.parallel import forced_exit


@contextmanager
def on_rank_0(args: argparse.Namespace) -> Iterator[None]:
    """Under torchrun only rank 0 runs the body, so only it prints, writes or binds a port."""
    if hasattr(args, "tensor_parallel") and torchrun.launch() is not None:
        ranks = arguments.read(arguments.gather(args), "tensor_parallel", values.whole(1), 1)
        if ranks > 1:
            from emu_gen.parallel.launch import follow_unless_rank_0

            follow_unless_rank_0(ranks)
    with forced_exit.always():
        yield
