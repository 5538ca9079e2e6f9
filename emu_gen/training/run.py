"""One run from end to end: check everything, encode, train, and write the result."""

import gc
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from emu_gen.checkpoint.preflight import Checkpoint, inspect
from emu_gen.checkpoint.weights import read_tensor
from emu_gen.errors import CheckpointError, OptionError, OutOfMemoryError
from emu_gen.families.catalog import check_task
from emu_gen.model.placement import Placement, place
from emu_gen.options import ModelOptions
from emu_gen.tasks import INTERLEAVED
from emu_gen.training import batches, digests, memory, output, samples, sequences
from emu_gen.training.data import find_examples
from emu_gen.training.dataset import Dataset
from emu_gen.training.examples import DataSource, Example, faults_error
from emu_gen.training.history import History, plot
from emu_gen.training.loop import PLOT_FILE, Trainer, run_steps
from emu_gen.training.network import NetworkSpec, build_network
from emu_gen.training.objective import NextToken
from emu_gen.training.options import Hyperparameters, TrainOptions, resolve
from emu_gen.training.processes import Processes
from emu_gen.training.state import RunState
from vq_decoder.memory import is_out_of_memory

log = logging.getLogger("emu_gen")


@dataclass(frozen=True)
class Outcome:
    model: ModelOptions  # the base, with the default model filled in
    hyperparameters: Hyperparameters
    history: History
    training: list[Example]
    held_out: list[Example]
    was_finished: bool  # by an earlier run of the same command


def train(
    data: DataSource, folder: Path, model: ModelOptions, options: TrainOptions, processes: Processes
) -> Outcome:
    """Every process calls it. All that can be checked without weights is checked first."""
    state = RunState(folder, processes)
    processes.on_first(state.check_output)
    placement = processes.together(lambda: _place(model, options, processes))
    examples, faults = processes.together(lambda: _find_some(data))
    checkpoint = processes.together(lambda: _inspect(model, examples))
    dataset = Dataset(checkpoint, examples, options.area, processes)
    dataset.check(data.path, faults)
    own = checkpoint.settings.training
    h = processes.together(lambda: resolve(options, own, len(examples), processes.size))
    is_4bit = placement.quantize is not None
    spec = NetworkSpec(
        checkpoint.config,
        placement.device,
        placement.dtype,
        h.rank,
        is_4bit,
        h.gradient_checkpointing,
    )
    identity = {
        "weights": processes.together(lambda: digests.of_shard_starts(checkpoint)),
        "data": dataset.digest,
        "quantize": placement.quantize,
        **h.defining(),
        "areas": {task: dataset.area_of(task) for task in {one.task for one in examples}},
    }
    kept, held = batches.split(len(examples), h.held_out, h.seed)
    tokens = _tokens_a_pass(dataset.longest, h.batch_size, processes.size)
    if h.samples:
        processes.on_first(lambda: samples.check_folder(folder, h.samples, examples))
    with state.opened(identity):
        if not (was_finished := state.is_finished):
            processes.together(lambda: memory.check_fits(spec, tokens, processes))
        processes.together(checkpoint.fetch)
        processes.on_first(lambda: state.extend_identity(digests.of_base(checkpoint)))
        if not was_finished:
            log.info("Examples: %s. Held out: %d.", _describe(examples), len(held))
            try:
                _train(checkpoint, dataset, spec, h, state, processes)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                room = memory.estimate(spec, tokens, processes.size).total - 1
                advice = memory.advice(spec, tokens, processes.size, room)
                raise OutOfMemoryError("out of memory while training. ", advice) from None
            state.finish()
    gc.collect()  # the network's hooks form cycles, and the samples need its memory
    torch.cuda.empty_cache()
    base = replace(model, model=model.model or checkpoint.name)
    training, held_out = [examples[i] for i in kept], [examples[i] for i in held]
    return Outcome(base, h, state.history, training, held_out, was_finished)


def _train(
    checkpoint: Checkpoint,
    dataset: Dataset,
    spec: NetworkSpec,
    h: Hyperparameters,
    state: RunState,
    processes: Processes,
) -> None:
    mesh = processes.mesh(spec.device)
    read = processes.together(lambda: _reader(checkpoint))
    encoded = dataset.encode(Placement(spec.device, spec.dtype))
    torch.cuda.empty_cache()
    kept, held = batches.split(len(encoded), h.held_out, h.seed)
    network = build_network(spec, read, h.seed, mesh)
    objective = NextToken([encoded[i] for i in kept], [encoded[i] for i in held], h, processes)
    run_steps(Trainer(network, objective, processes), h, state, processes)
    words = sequences.known_words(checkpoint, dataset.examples)
    output.write(network, checkpoint, words, state.output, processes)
    processes.on_first(lambda: plot(state.history, state.output / PLOT_FILE))


def _place(model: ModelOptions, options: TrainOptions, processes: Processes) -> Placement:
    if model.quantize not in (None, "int4"):
        raise OptionError("quantize", "training takes only int4, which keeps the base in NF4")
    if model.quantize and options.full:
        raise OptionError("quantize", "quantised weights cannot be trained. Leave out --full.")
    if model.dtype == "float16":
        raise OptionError("dtype", "gradients underflow in float16. Use bfloat16 or float32.")
    placement = place(model)
    cards = 1 if ":" in (model.device or "") else torch.cuda.device_count()
    if placement.kind.cuda_api and processes.local_size > cards:
        raise OptionError(
            "device",
            f"{processes.local_size} processes on this node would share one GPU. Start one "
            "process for each GPU, and choose the GPUs with CUDA_VISIBLE_DEVICES.",
        )
    # Cards from before Ampere have no bfloat16.
    return replace(placement, dtype=torch.float32) if placement.dtype == torch.half else placement


def _find_some(data: DataSource) -> tuple[list[Example], list[str]]:
    examples, faults = find_examples(data)
    if not examples:
        raise faults_error(data.path, faults)
    return examples, faults


def _inspect(model: ModelOptions, examples: Sequence[Example]) -> Checkpoint:
    task = next((one.task for one in examples if one.task in INTERLEAVED), examples[0].task)
    checkpoint = inspect(model, task)
    if checkpoint.family.diagonal:
        raise CheckpointError(
            f"{checkpoint.name} decodes along diagonals, and only raster models can be trained. "
            "Give one such as --model u0-4b."
        )
    for needed in dict.fromkeys(one.task for one in examples):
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


def _describe(examples: Sequence[Example]) -> str:
    tasks = Counter(example.task for example in examples)
    return ", ".join(f"{count:,} {task}" for task, count in tasks.items())
