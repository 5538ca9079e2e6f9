"""FlashAR: U0 or Emu3.5-Image, post-trained to sample a whole diagonal of codes at once."""

from collections.abc import Iterable
from dataclasses import replace

from emu_gen.families.u0 import U0
from emu_gen.sizes import Grid

U0_FLASH = replace(U0, name="u0-flashar", diagonal=True)
EMU35_FLASH = replace(
    U0_FLASH,
    name="emu3.5-flashar",
    # Its makers sample among all the codes.
    tasks={"t2i": {**U0.tasks["t2i"], "guidance": 2.5, "top_k": 131_072, "area": 512**2}},
    trained_grid=Grid(32, 32),
    borrows_vocabulary=True,
)


def has_vertical_branch(tensors: Iterable[str]) -> bool:
    """`tensors` are names, as released or as `convert` writes them."""
    return any(
        name.startswith(("vertical_block.", "vertical_head.", "vertical.")) for name in tensors
    )
