"""What a training step needs on each device, worked out before any weight is read."""

import logging
from dataclasses import replace
from typing import NamedTuple

import torch

from emu_gen.checkpoint.footprint import start_bytes
from emu_gen.checkpoint.layout import released_tensors
from emu_gen.checkpoint.memory import available
from emu_gen.checkpoint.remedies import Changes, cumulative, first_that_fits
from emu_gen.checkpoint.source import size_text
from emu_gen.errors import DoesNotFitError
from emu_gen.messages import Message, Option
from emu_gen.model.config import ModelConfig
from emu_gen.model.devices import KINDS, device_name
from emu_gen.training.loss import CHUNK_ROWS
from emu_gen.training.network import NetworkSpec, Targets
from emu_gen.training.options import DEFAULT_RANK
from emu_gen.training.processes import Processes

log = logging.getLogger("emu_gen")

_NF4_BYTES = 0.516  # four bits, and a quantised scale for each 64 weights
_TRAINED_BYTES = 16  # in float32: the weight, its gradient and Adam's two moments


class StepMemory(NamedTuple):
    weights: int
    optimiser: int  # with the gradients
    activations: int  # with the loss, and the layers that FSDP has gathered
    runtime: int

    @property
    def total(self) -> int:
        return sum(self)


def adapter_parameters(c: ModelConfig, rank: int, targets: Targets | None = None) -> int:
    if targets is not None:
        shapes = released_tensors(c)
        return sum(one.rank * sum(shapes[f"{name}.weight"][0]) for name, one in targets.items())
    queries, keys = c.heads * c.head_size, c.kv_heads * c.head_size
    return c.layers * rank * (7 * c.width + 2 * queries + 2 * keys + 3 * c.feed_forward)


def estimate(spec: NetworkSpec, tokens: int, processes: int) -> StepMemory:
    """`tokens` is the most that one pass holds."""
    c, item = spec.config, spec.dtype.itemsize
    layer, table = sum(a * b for a, b in c.layer_shapes().values()), c.vocab_size * c.width
    if spec.rank is None:
        trained, frozen = c.layers * layer + 2 * table, 0.0
    else:
        trained = adapter_parameters(c, spec.rank, spec.targets)
        body = c.layers * layer * (_NF4_BYTES if spec.is_4bit else item / processes)
        frozen = body + 2 * table * item / processes
    attention = (c.heads + c.kv_heads) * c.head_size
    # What autograd keeps of one layer for each token. The norms work in float32.
    saved = item * (6 * c.feed_forward + 6 * attention + 8 * c.width) + 4 * (
        attention + 2 * c.width
    )
    if spec.gradient_checkpointing:
        activations = tokens * (c.layers * c.width * (item if spec.rank else 4) + 2 * saved)
    else:
        activations = tokens * (c.layers + 1) * saved
    activations += min(tokens, CHUNK_ROWS) * c.vocab_size * (4 + item)
    if spec.is_distilled:  # the mask, which all heads and layers share, and the teacher's states
        activations += item * tokens * (tokens + c.width)
    if spec.rank is None:  # the head in `dtype`, its gradient, and that again in float32
        activations += table * (2 * item + 4) + 4 * layer
    if processes > 1:  # the head, the embeddings, and the layers in use and being prefetched
        activations += item * (2 * table + (0 if spec.is_4bit else 3 * layer))
    return StepMemory(
        round(frozen + 4 * trained / processes),
        (_TRAINED_BYTES - 4) * trained // processes,
        activations,
        start_bytes(spec.device),
    )


def share(device: torch.device, processes: Processes) -> int:
    """The bytes that this process can still use."""
    return available(device) // (1 if KINDS[device.type].own_memory else processes.local_size)


def check_fits(spec: NetworkSpec, tokens: int, processes: Processes) -> None:
    need, room = estimate(spec, tokens, processes.size), share(spec.device, processes)
    each = f" for each of {processes.size} processes" if processes.size > 1 else ""
    summary = (
        f"needs about {size_text(need.total)}{each} (weights {size_text(need.weights)}, optimiser "
        f"{size_text(need.optimiser)}, activations {size_text(need.activations)}), and "
        f"{device_name(spec.device)} has {size_text(room)} free"
    )
    if need.total > room:
        raise DoesNotFitError(f"training {summary}. ", advice(spec, tokens, processes.size, room))
    log.info("Training %s.", summary)


def advice(spec: NetworkSpec, tokens: int, processes: int, room: int) -> Message:
    """The smallest change that fits in `room` bytes."""

    def need(changes: Changes) -> int:
        rank = DEFAULT_RANK if "full" in changes else spec.rank
        is_4bit = spec.is_4bit or "quantize" in changes
        changed = replace(spec, gradient_checkpointing=True, rank=rank, is_4bit=is_4bit)
        return estimate(changed, tokens, processes).total

    steps: list[Changes] = [{"gradient_checkpointing": True}] * (not spec.gradient_checkpointing)
    steps += [{"full": False}] * (spec.rank is None) + [{"quantize": "int4"}] * (not spec.is_4bit)
    if remedy := first_that_fits(cumulative(*steps), need, room):
        return Message("It fits with ", remedy.options, f" ({size_text(remedy.total)}).")
    smaller = Option("area"), ", a smaller model such as ", Option("model", "u0-4b")
    return Message("Use a smaller ", *smaller, ", or more GPUs.")
