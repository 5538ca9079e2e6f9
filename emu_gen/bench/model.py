"""What is measured: a checkpoint, or random weights of a named shape."""

import gc
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from emu_gen.bench import shapes
from emu_gen.checkpoint import memory
from emu_gen.checkpoint.footprint import Demand
from emu_gen.checkpoint.load import load_model
from emu_gen.checkpoint.preflight import Checkpoint, inspect
from emu_gen.engine.engine import Engine
from emu_gen.engine.methods.window import WINDOWS
from emu_gen.engine.runner import Runner
from emu_gen.engine.sampling import Sampling
from emu_gen.engine.spec import JobSpec
from emu_gen.errors import OptionError
from emu_gen.families.emu35 import IMAGE
from emu_gen.model.config import ModelConfig
from emu_gen.model.linear import check_scheme
from emu_gen.model.parallel import shard_config
from emu_gen.model.placement import Placement, place
from emu_gen.model.transformer import Transformer
from emu_gen.options import SCHEMES, ModelOptions
from emu_gen.parallel.loading import load_runner
from emu_gen.parallel.runner import start_runner
from emu_gen.sizes import Grid
from emu_gen.stream.prompt import Prompt
from emu_gen.stream.rules import Rules
from emu_gen.stream.vocabulary import Vocabulary
from vq_decoder import VQConfig

GUIDANCE, CODES = IMAGE.tasks["t2i"]["guidance"], Sampling(IMAGE.tasks["t2i"]["top_k"])
PROMPT_LENGTHS = (30, 12)  # a short prompt in its template, and the unconditional one
DEMAND = Demand(4200, 2048, WINDOWS[-1], None)  # of the timed passes


@dataclass(frozen=True)
class BenchModel:
    options: ModelOptions
    shape: str | None  # or None for the checkpoint that the options name

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        return None if self.shape else inspect(self.options)

    @property
    def config(self) -> ModelConfig:
        return self.checkpoint.config if self.checkpoint else shapes.SHAPES[str(self.shape)]

    @property
    def share(self) -> ModelConfig:
        """What one rank holds."""
        return shard_config(self.config, self.placement.ranks)

    @property
    def vq_config(self) -> VQConfig:
        return self.checkpoint.vq_config if self.checkpoint else shapes.VQ

    @property
    def vocabulary(self) -> Vocabulary:
        return self.checkpoint.vocabulary if self.checkpoint else Vocabulary()

    @cached_property
    def placement(self) -> Placement:
        placement = place(self.options)
        stored = self.checkpoint.scheme if self.checkpoint else None
        return replace(placement, quantize=stored or placement.quantize)

    @property
    def label(self) -> str:
        """The precision, as the rows name it."""
        placement = self.placement
        weights = placement.quantize or str(placement.dtype).removeprefix("torch.")
        ranks = f" on {placement.ranks} ranks" * (placement.ranks > 1)
        return weights + (" with int8 cache" if placement.kv_cache else "") + ranks

    @property
    def is_diagonal(self) -> bool:
        return self.config.vertical_layers > 0

    @property
    def conditions(self) -> set[str]:
        """What targets depend on: the weights, their precision, and the device."""
        device, weights = self.placement.device, self.shape or self.options.model
        card = torch.cuda.get_device_name(device).split() if self.placement.kind.cuda_api else []
        return {str(weights), self.label, device.type, *card}

    def room(self) -> int:
        """The free memory of one rank."""
        return memory.share(self.placement)

    def fits(self) -> bool:
        release()
        need = memory.estimate(self.config, self.vq_config, self.placement, DEMAND)
        return need.total <= self.room()

    def precisions(self) -> list["BenchModel"]:
        """The one asked for, or on random weights, all that the device has arithmetic for."""
        if self.checkpoint or self.options.quantize:
            return [self]
        schemes, fp8 = runnable_schemes(self.placement.device), self.placement.kind.fp8
        return [self] + [self.but(quantize=one) for one in schemes if fp8 or one != "fp8"]

    def but(self, **options: object) -> "BenchModel":
        return BenchModel(replace(self.options, **options), self.shape)  # type: ignore[arg-type]

    def transformer(self) -> Transformer:
        release()
        if self.checkpoint:
            return load_model(self.checkpoint, self.placement)
        return shapes.random_model(self.config, self.placement)

    def runner(self) -> Runner:
        """On several ranks it is a `ParallelRunner`, which has to be closed."""
        if self.placement.ranks == 1:
            return Runner(self.transformer(), self.placement)
        release()
        if self.checkpoint:
            return load_runner(self.checkpoint, self.placement, DEMAND, self.options)
        return start_runner(self.config, self.placement, shapes.random_model)

    def engine(self, runner: Runner, jobs: int = 1) -> Engine:
        return Engine(runner, self.vocabulary, 2**31, jobs)

    def picture(self, grid: Grid, seed: int, reference: Sequence[int] = ()) -> JobSpec:
        """A serial job with a prompt of its own, so that nothing is shared."""
        size = self.vocabulary.text_size
        conditional, unconditional = (
            (*reference, *[(seed + n) % size for n in range(length)]) for length in PROMPT_LENGTHS
        )
        prompt = Prompt(conditional, unconditional)
        return JobSpec(prompt, Rules(grid, max_text_tokens=0), seed, GUIDANCE, CODES, CODES, 1)


def runnable_schemes(device: torch.device) -> list[str]:
    schemes = []
    for scheme in SCHEMES:
        with suppress(OptionError):
            check_scheme(scheme, device)
            schemes.append(scheme)
    return schemes


def release() -> None:
    """Two models of 34B parameters never fit together."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
