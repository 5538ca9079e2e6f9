"""How to train. Loads no torch."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from emu_gen.errors import CheckpointError, InputError, OptionError
from emu_gen.io import values
from emu_gen.io.declarations import declared, option, read_options
from emu_gen.io.option_names import option_name
from emu_gen.request import SEEDS
from emu_gen.sizes import MAX_SIDE

DEFAULT_RANK = 32
_LORA = {"rank": DEFAULT_RANK, "learning_rate": 1e-4, "save_every": 50}
_FULL = {"learning_rate": 6e-6, "save_every": 250}
_BOTH = {
    "steps": 1000,
    "seed": 0,
    "unconditional": 0.1,
    "gradient_checkpointing": True,
    "samples": 4,
}
_BATCH_SIZE = 4
_PICTURES = 256
_MOST_HELD_OUT = 32


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """An option left at None takes the model's own default, or else the one in its help."""

    steps: int | None = option(values.whole(1, 10**8), "N", "optimiser steps (default: 1000)")
    rank: int | None = option(
        values.whole(1, 1024), "N", "the adapter's rank; alpha is twice this (default: 32)"
    )
    learning_rate: float | None = option(
        values.real(0, 1, above=True), "X", "at its peak (default: 1e-4, and 6e-6 with --full)"
    )
    batch_size: int | None = option(
        values.whole(1, 2**16),
        "N",
        "examples in a step, over all processes (default: 4, or one for each process)",
    )
    seed: int | None = option(
        values.whole(0, SEEDS - 1), "N", "fixes the first weights and the order (default: 0)"
    )
    full: bool | None = option(values.switch, None, "train all the weights, not an adapter")
    area: int | None = option(
        values.area, "N", "pixels in each picture, which keeps its shape (default: the task's)"
    )
    unconditional: float | None = option(
        values.real(0, 1),
        "X",
        "the share of examples that lose their prompt, which guidance needs (default: 0.1)",
    )
    held_out: int | None = option(
        values.whole(0), "N", "examples kept out of training (default: a tenth, at most 32)"
    )
    gradient_checkpointing: bool | None = option(
        values.switch, None, "compute activations twice to save memory (default: yes)"
    )
    save_every: int | None = option(
        values.whole(1), "N", "steps between saves (default: 50, and 250 with --full)"
    )
    samples: int | None = option(
        values.whole(0, 64),
        "N",
        "pictures to make at each evaluation and at the end, in DIR-samples (default: 4)",
    )

    def __post_init__(self) -> None:
        read_options(self)
        if self.full and self.rank is not None:
            raise OptionError("rank", "belongs to an adapter, and --full trains none")


@dataclass(frozen=True, kw_only=True)
class DistillOptions(TrainOptions):
    lag: int | None = option(
        values.whole(1, MAX_SIDE), "N", "codes by which each row starts after the one above"
    )
    pictures: int | None = option(
        values.whole(1, 10**6),
        "N",
        "how many the model samples to learn from, going round the prompts with new seeds "
        f"(default: {_PICTURES}, or one for each row if that is more)",
    )


OPTIONS = tuple(declared(TrainOptions))
DISTILL_OPTIONS = tuple(name for name in declared(DistillOptions) if name != "full")


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """`TrainOptions` with every default filled in."""

    steps: int
    rank: int | None = None  # None trains all the weights
    learning_rate: float
    batch_size: int
    seed: int
    area: int | None = None
    unconditional: float
    held_out: int
    gradient_checkpointing: bool
    save_every: int
    samples: int
    lag: int | None = None  # this and `pictures` are set only in distilling
    pictures: int | None = None

    def defining(self) -> dict[str, Any]:
        """Those that decide the weights. A run is resumed only with the same ones."""
        free = ("gradient_checkpointing", "save_every", "samples")
        return {name: value for name, value in asdict(self).items() if name not in free}


def resolve(
    given: TrainOptions, own: Mapping[str, Any], examples: int, processes: int
) -> Hyperparameters:
    """`own` holds the model's defaults: options under `lora`, `full` and `distill`. In distilling,
    `examples` counts the rows of the prompt file."""
    kind = "distill" if isinstance(given, DistillOptions) else "full" if given.full else "lora"
    try:
        names, listed = tuple(declared(given)), own.get(kind, {}).items()
        defaults = type(given)(**{option_name(k, names): v for k, v in listed})
    except InputError as error:
        raise CheckpointError("the model's emu_gen.json: training: ", error.message) from None
    filled: dict[str, Any] = _BOTH | (_FULL if given.full else _LORA)
    filled["batch_size"] = max(_BATCH_SIZE, processes)
    for options in (defaults, given):
        filled |= {k: v for k, v in asdict(options).items() if v is not None and k != "full"}
    if isinstance(given, DistillOptions):
        usual = max(examples, filled.get("pictures", _PICTURES))
        examples = filled["pictures"] = given.pictures or usual
    filled.setdefault("held_out", min(examples // 10, _MOST_HELD_OUT))
    if filled["held_out"] >= examples:
        raise OptionError(
            "held_out", f"there are only {examples:,} examples, so none would be left"
        )
    return Hyperparameters(**filled)
