"""This process's place among those that `torchrun` started. Loads no torch."""

import os
from typing import NamedTuple

from emu_gen.errors import InputError, OptionError

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class Launch(NamedTuple):
    """The variables that torchrun sets."""

    rank: int
    size: int
    local_rank: int  # on this node
    local_size: int

    def replica(self, ranks: int) -> tuple[int, int]:
        """The index of this process's copy of the model, and the number of copies."""
        if self.size % ranks:
            raise OptionError(
                "tensor_parallel",
                f"torchrun started {self.size} processes, which do not make groups of {ranks}. "
                f"Start {ranks}, or a multiple of it.",
            )
        return self.rank // ranks, self.size // ranks


def launch() -> Launch | None:
    """None without torchrun, and where it started only this process."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    try:
        found = Launch(*(int(os.environ[name]) for name in _VARIABLES))
    except (KeyError, ValueError):
        raise InputError(
            f"TORCHELASTIC_RUN_ID is set, as under torchrun, but {', '.join(_VARIABLES)} are not "
            "all whole numbers. Unset it, or set them."
        ) from None
    return found if found.size > 1 else None
