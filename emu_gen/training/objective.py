"""What a run minimises. The loop knows no more of the examples than this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from emu_gen.training import batches
from emu_gen.training.batches import EncodedExample, TokenSequence
from emu_gen.training.network import Network
from emu_gen.training.options import Hyperparameters
from emu_gen.training.processes import Processes


class Objective(Protocol):
    def losses(self, network: Network, step: int) -> Iterator[Tensor]:
        """A scalar for each of this process's passes. Those of all add up to the step's loss."""

    def evaluate(self, network: Network) -> tuple[float, float] | None:
        """The held-out nats a token and nats a code, or None if nothing is held out."""


@dataclass(frozen=True)
class NextToken:
    """The cross-entropy of the examples' answers, in nats a token."""

    training: Sequence[EncodedExample]
    held_out: Sequence[EncodedExample]
    hyperparameters: Hyperparameters
    processes: Processes
    order: int | str  # the seed of the batches

    def losses(self, network: Network, step: int) -> Iterator[Tensor]:
        h, processes = self.hyperparameters, self.processes
        batch = batches.batch_for_step(
            self.training, step, h.batch_size, h.unconditional, self.order
        )
        tokens = sum(len(one.answer) for one in batch)
        for some in batches.micro_batches(batch, processes.rank, processes.size):
            yield network(*batches.collate(some, network.spec.device))[0] / tokens

    def evaluate(self, network: Network) -> tuple[float, float] | None:
        if not (sequences := [one.conditional for one in self.held_out]):
            return None
        processes, spec = self.processes, network.spec
        first_code, sums = spec.config.first_code, torch.zeros(2, device=spec.device)
        for some in batches.micro_batches(sequences, processes.rank, processes.size):
            sums += network(*batches.collate(some, spec.device, first_code))
        loss, code_loss = processes.sum(sums.tolist())
        codes = sum(int((one.answer >= first_code).sum()) for one in sequences)
        return loss / sum(len(one.answer) for one in sequences), code_loss / max(codes, 1)


@dataclass(frozen=True)
class Divergence:
    """KL(the base in raster order ‖ the adapted model with the lag), in nats a code."""

    training: Sequence[EncodedExample]
    held_out: Sequence[EncodedExample]
    hyperparameters: Hyperparameters
    processes: Processes
    order: int | str  # the seed of the batches

    def losses(self, network: Network, step: int) -> Iterator[Tensor]:
        h = self.hyperparameters
        batch = batches.batch_for_step(
            self.training, step, h.batch_size, h.unconditional, self.order
        )
        return self._shares(network, batch)

    def evaluate(self, network: Network) -> tuple[float, float] | None:
        if not (sequences := [one.conditional for one in self.held_out]):
            return None
        [loss] = self.processes.sum([float(sum(self._shares(network, sequences)))])
        return loss, loss  # only codes are scored

    def _shares(self, network: Network, batch: Sequence[TokenSequence]) -> Iterator[Tensor]:
        spec, lag = network.spec, self.hyperparameters.lag
        assert lag is not None
        codes = sum(one.grid.codes for one in batch if one.grid)
        for some in batches.micro_batches(batch, self.processes.rank, self.processes.size):
            ids, rows, _, code_rows = batches.collate(some, spec.device, spec.config.first_code)
            mask = batches.wavefront_mask(some, lag, spec.device, spec.dtype)
            yield network.divergence(ids, rows[code_rows], mask) / codes
