"""The cards that docs/memory.md names, and the options that it gives for each."""

from typing import NamedTuple

CONTEXT_MIB = 600  # taken by CUDA itself, before the first tensor


class Card(NamedTuple):
    sm: int
    mib: int  # as the driver reports it, which is less than the size that the card is sold under


CARDS = {
    80: Card(90, 81_000),
    48: Card(89, 45_400),
    40: Card(80, 40_400),
    32: Card(120, 32_100),
    24: Card(89, 24_080),
    16: Card(89, 15_900),
}


class Case(NamedTuple):
    gigabytes: int
    options: str = ""
    edits: bool = True
    fits: bool = True
    quick: bool = False  # runs without FULL=1
    manifest: str = "full-size.json"

    def __str__(self):
        return "-".join([f"{self.gigabytes}GB", *self.options.replace("--", "").split()])


CASES = [
    Case(80),
    Case(48, "--quantize fp8"),
    Case(48, "--quantize int8"),
    Case(40, "--quantize int8", quick=True),
    Case(32, "--quantize int4"),
    Case(24, "--quantize int4", edits=False, quick=True),
    Case(24, "--quantize int4 --kv-cache int8", quick=True),
    Case(16, "--quantize int4 --kv-cache int8", fits=False),
]
