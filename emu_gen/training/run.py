"""One run of `train` or `distill` from end to end: check everything, train, write the result."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from emu_gen.checkpoint.adapter import Adapter
from emu_gen.checkpoint.adapter_config import WEIGHTS_FILE
from emu_gen.checkpoint.memory import cap
from emu_gen.checkpoint.preflight import Checkpoint, inspect
from emu_gen.checkpoint.reader import read_tensor, watch_shards
from emu_gen.errors import CheckpointError, OptionError, OutOfMemoryError
from emu_gen.families.catalog import check_task
from emu_gen.io.files import file_id
from emu_gen.model.devices import check_more_than_generating
from emu_gen.model.placement import Placement, place
from emu_gen.options import ModelOptions
from emu_gen.pipeline.events import Result
from emu_gen.request import Request
from emu_gen.tasks import INTERLEAVED
from emu_gen.training import batches, digests, memory, output, samples, starting
from emu_gen.training.batches import EncodedExample
from emu_gen.training.history import History
from emu_gen.training.loop import NotFiniteError, Trainer, run_steps
from emu_gen.training.network import NetworkSpec, build_network
from emu_gen.training.objective import Divergence, NextToken
from emu_gen.training.options import Hyperparameters, TrainOptions
from emu_gen.training.processes import Processes
from emu_gen.training.results import Results
from emu_gen.training.sampler import Sampler, release_memory
from emu_gen.training.state import RunState
from vq_decoder.memory import is_out_of_memory

log = logging.getLogger("emu_gen")

Draw = Callable[[Sequence[Request]], Sequence[Result]]


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """All in which `train` and `distill` differ. Making one reads no weights."""

    model: ModelOptions  # with the default model filled in. `lora` is the adapter to start from
    checkpoint: Checkpoint
    placement: Placement
    hyperparameters: Hyperparameters
    names: Sequence[str]  # of the examples
    tasks: Sequence[str]  # of the examples
    split: starting.Split
    longest: int  # in tokens
    identity: Mapping[str, Any]  # of the examples, as `RunState` compares it
    encode: Callable[[Mapping[str, str]], list[EncodedExample]]  # it gets `digests.of_base`
    own_settings: output.Settings
    sample_paths: Sequence[Path]
    sample_requests: Callable[[Sequence[int]], list[Request]]  # it gets indices, best first
    # It gets those requests, what the result drew for them, and a way to draw with the base alone.
    save_samples: Callable[[Sequence[Request], Sequence[Result], Draw], None]


class Outcome(NamedTuple):
    plan: RunPlan
    history: History
    results: Results
    sampler: Sampler
    was_finished: bool  # by an earlier run of the same command


def run(make_plan: Callable[[Processes], RunPlan], folder: Path, processes: Processes) -> Outcome:
    """Every process calls it. All that can be checked without weights is checked first."""
    state = RunState(folder, processes)
    processes.on_first(state.check_output)
    plan = make_plan(processes)
    checkpoint, placement, h = plan.checkpoint, plan.placement, plan.hyperparameters
    start = next(iter(checkpoint.adapters), None)
    spec = NetworkSpec(
        checkpoint.config,
        placement.device,
        placement.dtype,
        h.rank,
        is_4bit=placement.quantize is not None,
        gradient_checkpointing=h.gradient_checkpointing,
        is_distilled=h.lag is not None,
        targets=starting.targets_of(start) if start else None,
    )
    identity: dict[str, Any] = {
        "weights": processes.together(lambda: digests.of_shard_starts(checkpoint)),
        **plan.identity,
        "quantize": placement.quantize,
        **h.defining(),
        "lora": None,
    }
    if start:
        outputs = [one / WEIGHTS_FILE for one in (folder, state.best_folder)]
        processes.on_first(lambda: _keep_apart(start, outputs))
        record = processes.together(lambda: start.record)
        identity |= {"lora": f"{record['digest']}:{start.scale}", "split": plan.split.held_out}
    tokens = _tokens_a_pass(plan.longest, h.batch_size, processes.size)
    need = memory.estimate(spec, tokens, processes.size)
    with state.opened(identity):
        results = Results(plan, state, processes)
        sampler = Sampler(plan, folder, state.history, need, processes)
        if not (was_finished := state.is_finished):
            if plan.split.held_out:
                processes.on_first(state.check_best_folder)
            processes.together(lambda: memory.check_fits(spec, tokens, processes))
        processes.together(checkpoint.fetch)
        base = processes.on_first(lambda: digests.of_base(checkpoint))
        processes.on_first(lambda: state.extend_identity(base))
        if not was_finished:
            log.info("Examples: %s. Held out: %d.", _describe(plan.tasks), len(plan.split.held_out))
            # Going on with the first run's seed would repeat that run's first batches.
            order = f"{h.seed}/{identity['lora']}" if start else h.seed
            try:
                _train(plan, base, spec, order, state, results, sampler, processes)
            except NotFiniteError:
                if advice := results.advice_on_best():
                    log.warning("%s", advice)
                raise
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                remedy = memory.advice(spec, tokens, processes.size, need.total - 1)
                raise OutOfMemoryError("out of memory while training. ", remedy) from None
            state.finish()
    release_memory()  # for the samples
    return Outcome(plan, state.history, results, sampler, was_finished)


def _keep_apart(start: Adapter, outputs: Sequence[Path]) -> None:
    if (own := file_id(start.source.folder / WEIGHTS_FILE)) and own in map(file_id, outputs):
        raise OptionError(
            "lora",
            f"this run would write over {start.source.where()}. Give -o a new folder to go on "
            "from it. To resume a stopped run, repeat its own command.",
        )


def _train(
    plan: RunPlan,
    base: Mapping[str, str],
    spec: NetworkSpec,
    order: int | str,
    state: RunState,
    results: Results,
    sampler: Sampler,
    processes: Processes,
) -> None:
    mesh, h = processes.mesh(spec.device), plan.hyperparameters
    encoded = plan.encode(base)
    release_memory()
    training, held_out = (
        [encoded[index] for index in part] for part in (plan.split.training, plan.split.held_out)
    )
    read = processes.together(lambda: _reader(plan.checkpoint))
    network = build_network(spec, read, h.seed, mesh)
    kind = Divergence if spec.is_distilled else NextToken
    trainer = Trainer(network, kind(training, held_out, h, processes, order), processes)
    if state.history.step == 0:
        processes.on_first(lambda: samples.clear_sheet(state.output))
    run_steps(trainer, h, state, results, sampler, processes)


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
    folder, check_unchanged = checkpoint.fetch(), watch_shards(checkpoint)
    first = starting.first_weights(checkpoint.adapters[0]) if checkpoint.adapters else {}

    def read(name: str) -> Tensor:
        tensor = first[name] if name in first else read_tensor(folder, checkpoint.entries[name])
        check_unchanged()
        return tensor

    return read


def _tokens_a_pass(longest: int, batch_size: int, processes: int) -> int:
    share = -(-batch_size // processes) * longest
    return max(longest, min(share, batches.MICRO_BATCH_TOKENS))


def _describe(tasks: Sequence[str]) -> str:
    return ", ".join(f"{count:,} {task}" for task, count in Counter(tasks).items())
