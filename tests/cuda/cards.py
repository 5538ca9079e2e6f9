"""The cards that docs/performance.md names, and the options that it gives for each."""

from typing import NamedTuple

CONTEXT_MIB = 600  # taken by CUDA itself, before the first tensor
DESKTOP_GIB = 0.8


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
    15: Card(75, 14_900),  # a T4
    12: Card(89, 11_900),
    8: Card(89, 7_800),
}


MANIFESTS = {
    "emu3.5": "full-size.json",
    "u0-4b": "family/u0-4b-full-size.json",
    "u0-flash": "family/u0-flashar-full-size.json",
}


class Case(NamedTuple):
    model: str
    gigabytes: int
    options: str = ""
    edits: bool = True
    fits: bool = True
    quick: bool = False  # runs without FULL=1
    brief: bool = False  # makes one picture and one edit, with no batch and no server
    commands: bool = False  # also runs `generate` and `edit` with no model, on what `use` saved
    lag: int | None = None
    switches: bool = False  # also switches adapters
    chosen: bool = False  # has a desktop on the card, and is what `emu-gen use` then chooses
    edit_fills: bool = False  # an edit fits only by releasing its cache once the card is full

    @property
    def has_graphs(self):
        return CARDS[self.gigabytes].sm >= 80

    def __str__(self):
        options = self.options.replace("--", "").split() + [f"lag-{self.lag}"] * bool(self.lag)
        return "-".join([self.model, f"{self.gigabytes}GB", *options])


CASES = [
    Case("u0-4b", 8, "--quantize int4", quick=True, commands=True, chosen=True, edit_fills=True),
    Case("u0-4b", 8, "--quantize int4", quick=True, brief=True, lag=4, switches=True),
    Case("u0-4b", 15, quick=True, brief=True),
    Case("u0-4b", 15, "--quantize int4", brief=True),
    Case("u0-4b", 24, "--quantize int4 --max-autotune", brief=True),
    Case("u0-flash", 24, "--quantize int4", edits=False),
    Case("u0-flash", 24, "--quantize int4 --kv-cache int8", quick=True, chosen=True),
    Case("u0-4b", 12, "--quantize int8", quick=True, brief=True, chosen=True),
    Case("u0-4b", 16, quick=True, chosen=True),
    Case("u0-flash", 80, quick=True),
    Case("u0-flash", 48, "--quantize fp8"),
    Case("emu3.5", 16, "--quantize int4 --kv-cache int8", fits=False, quick=True),
    Case("emu3.5", 24, "--quantize int4", quick=True),
    Case("emu3.5", 24, "--quantize int4 --kv-cache int8", quick=True),
    Case("emu3.5", 40, "--quantize int8", quick=True),
    Case("emu3.5", 48, "--quantize fp8"),
    Case("emu3.5", 48, "--quantize int8"),
    Case("emu3.5", 32, "--quantize int4"),
    Case("emu3.5", 80),
]
