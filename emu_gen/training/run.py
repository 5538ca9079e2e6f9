"""One run of `train` or `distill` from end to end: check everything, train, write the result."""

import gc
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from emu_gen.checkpoint.memory import cap
from emu_gen.checkpoint.preflight import Checkpoint, inspect
from emu_gen.checkpoint.reader import read_tensor
from emu_gen.errors import CheckpointError, OptionError, OutOfMemoryError
from emu_gen.families.catalog import check_task
from emu_gen.model.devices import check_more_than_generating
from emu_gen.model.placement import Placement, place
from emu_gen.options import ModelOptions
from emu_gen.tasks import INTERLEAVED
from emu_gen.training import batches, digests, memory, output
from emu_gen.training.batches import EncodedExample
from emu_gen.training.history import History, plot
from emu_gen.training.loop import PLOT_FILE, Trainer, run_steps
from emu_gen.training.network import NetworkSpec, build_network
from emu_gen.training.objective import Divergence, NextToken
from emu_gen.training.options import Hyperparameters, TrainOptions
from emu_gen.training.processes import Processes
from emu_gen.training.state import RunState
from vq_decoder.memory import is_out_of_memory

log = logging.getLogger("emu_gen")


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """All in which `train` and `distill` differ. Making one reads no weights."""

    model: ModelOptions  # the base, with the default model filled in
    checkpoint: Checkpoint
    placement: Placement
    hyperparameters: Hyperparameters
    names: Sequence[str]  # of the examples
    tasks: Sequence[str]  # of the examples
    longest: int  # in tokens
    identity: Mapping[str, Any]  # of the examples, as `RunState` compares it
    encode: Callable[[Mapping[str, str]], list[EncodedExample]]  # it gets `digests.of_base`
    own_settings: output.Settings
    sample_paths: Sequence[Path]
    make_samples: Callable[[Sequence[int]], None]  # it gets the examples' indices, best first

    def split(self) -> tuple[list[int], list[int]]:
        h = self.hyperparameters
        return batches.split(len(self.names), h.held_out, h.seed)


class Outcome(NamedTuple):
    plan: RunPlan
    history: History
    was_finished: bool  # by an earlier run of the same command


def run(make_plan: Callable[[Processes], RunPlan], folder: Path, processes: Processes) -> Outcome:
    """Every process calls it. All that can be checked without weights is checked first."""
    state = RunState(folder, processes)
    processes.on_first(state.check_output)
    plan = make_plan(processes)
    checkpoint, placement, h = plan.checkpoint, plan.placement, plan.hyperparameters
    spec = NetworkSpec(
        checkpoint.config,
        placement.device,
        placement.dtype,
        h.rank,
        is_4bit=placement.quantize is not None,
        gradient_checkpointing=h.gradient_checkpointing,
        is_distilled=h.lag is not None,
    )
    identity = {
        "weights": processes.together(lambda: digests.of_shard_starts(checkpoint)),
        **plan.identity,
        "quantize": placement.quantize,
        **h.defining(),
    }
    tokens = _tokens_a_pass(plan.longest, h.batch_size, processes.size)
    with state.opened(identity):
        if not (was_finished := state.is_finished):
            processes.together(lambda: memory.check_fits(spec, tokens, processes))
        processes.together(checkpoint.fetch)
        base = processes.on_first(lambda: digests.of_base(checkpoint))
        processes.on_first(lambda: state.extend_identity(base))
        if not was_finished:
            log.info("Examples: %s. Held out: %d.", _describe(plan.tasks), h.held_out)
            try:
                _train(plan, base, spec, state, processes)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                room = memory.estimate(spec, tokens, processes.size).total - 1
                advice = memory.advice(spec, tokens, processes.size, room)
                raise OutOfMemoryError("out of memory while training. ", advice) from None
            state.finish()
    _release_memory()  # for the samples
    return Outcome(plan, state.history, was_finished)


def _train(
    plan: RunPlan, base: Mapping[str, str], spec: NetworkSpec, state: RunState, processes: Processes
) -> None:
    mesh, h = processes.mesh(spec.device), plan.hyperparameters
    read = processes.together(lambda: _reader(plan.checkpoint))
    encoded = plan.encode(base)
    _release_memory()
    training, held_out = ([encoded[index] for index in part] for part in plan.split())
    network = build_network(spec, read, h.seed, mesh)
    objective = (Divergence if spec.is_distilled else NextToken)(training, held_out, h, processes)
    run_steps(Trainer(network, objective, processes), h, state, processes)
    output.write(network, plan.checkpoint, plan.own_settings, state.output, processes)
    processes.on_first(lambda: plot(state.history, state.output / PLOT_FILE))


def _release_memory() -> None:
    gc.collect()  # hooks and compiled code form cycles
    torch.cuda.empty_cache()


def place_base(model: ModelOptions, options: TrainOptions, processes: Processes) -> Placement:
    if model.quantize not in (None, "int4"):
        raise OptionError("quantize", "training takes only int4, which keeps the base in NF4")
    if model.quantize and options.full:
        raise OptionError("quantize", "quantised weights cannot be trained. Leave out --full.")
    if model.dtype == "float16":
        raise OptionError("dtype", "gradients underflow in float16. Use bfloat16 or float32.")
    placement = place(model)
    check_more_than_generating(placement.device, "training")
    cap(placement.device)
    cards = 1 if ":" in (model.device or "") else torch.cuda.device_count()
    if placement.kind.cuda_api and processes.local_size > cards:
        raise OptionError(
            "device",
            f"{processes.local_size} processes on this node would share one GPU. Start one "
            "process for each GPU, and choose the GPUs with CUDA_VISIBLE_DEVICES.",
        )
    # Cards from before Ampere have no bfloat16.
    return replace(placement, dtype=torch.float32) if placement.dtype == torch.half else placement


def inspect_base(model: ModelOptions, tasks: Sequence[str]) -> Checkpoint:
    task = next((one for one in tasks if one in INTERLEAVED), tasks[0])
    checkpoint = inspect(model, task)
    if checkpoint.family.diagonal:
        raise CheckpointError(
            f"{checkpoint.name} decodes along diagonals, and only raster models can be trained or "
            "distilled. Give one such as --model u0-4b."
        )
    for needed in dict.fromkeys(tasks):
        check_task(checkpoint.name, checkpoint.family, needed)
    if checkpoint.is_converted:
        raise CheckpointError(
            f"{checkpoint.source.where()} was written by `convert`, and training needs the "
            "released weights. For a 4-bit base, give those with --quantize int4."
        )
    return checkpoint


def _reader(checkpoint: Checkpoint) -> Callable[[str], Tensor]:
    folder = checkpoint.fetch()
    return lambda name: read_tensor(folder, checkpoint.entries[name])


def _tokens_a_pass(longest: int, batch_size: int, processes: int) -> int:
    share = -(-batch_size // processes) * longest
    return max(longest, min(share, batches.MICRO_BATCH_TOKENS))


def _describe(tasks: Sequence[str]) -> str:
    return ", ".join(f"{count:,} {task}" for task, count in Counter(tasks).items())
