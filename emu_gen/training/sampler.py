"""Draws the same few seeds at each evaluation, for a sheet, and at the end, as the samples.

The engine has its own copy of the base, since it fuses and quantises the weights in other ways
than the trainer does. It stays loaded if a step has room beside it.
"""

import gc
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from emu_gen.checkpoint.memory import available
from emu_gen.errors import DoesNotFitError, EmuError, OutOfMemoryError
from emu_gen.messages import Message
from emu_gen.model.devices import KINDS
from emu_gen.options import Lora, ModelOptions
from emu_gen.pipeline import Pipeline
from emu_gen.pipeline.events import Result, collect_results
from emu_gen.request import Request
from emu_gen.training import memory, samples
from emu_gen.training.history import History
from emu_gen.training.memory import StepMemory
from emu_gen.training.network import Network
from emu_gen.training.processes import Processes
from vq_decoder.memory import is_out_of_memory

if TYPE_CHECKING:
    from emu_gen.training.run import RunPlan

log = logging.getLogger("emu_gen")

# Drawing is skipped while it has taken more than this share of the time, and these seconds.
_SHARE, _SECONDS = 1 / 3, 10
_HOST = torch.device("cpu")


class _Stopped(Exception):
    """A signal came while the sheet was being drawn."""


class Sampler:
    """Only the first process uses it."""

    def __init__(
        self,
        plan: "RunPlan",
        output: Path,
        history: History,
        need: StepMemory,
        processes: Processes,
    ) -> None:
        self._plan, self._output, self._history = plan, output, history
        self._need, self._processes = need, processes
        self._is_full = plan.hyperparameters.rank is None
        self._pipeline: Pipeline | None = None
        self._is_on, self._has_skipped = plan.hyperparameters.samples > 0, False
        self._began, self._spent = 0.0, 0.0

    @cached_property
    def _requests(self) -> list[Request]:
        return self._plan.sample_requests(self._plan.split.held_out + self._plan.split.training)

    def is_due(self) -> bool:
        """Whether to draw the present step."""
        self._began = self._began or time.monotonic()
        if not self._is_on or self._history.step in samples.drawn_steps(self._output):
            return False
        if self._spent <= max(_SECONDS, _SHARE * (time.monotonic() - self._began)):
            return True
        if not self._has_skipped:
            log.info("The sheet leaves out some steps, so that most of the time goes to training.")
        self._has_skipped = True
        return False

    def add_to_sheet(self, network: Network, signals: Sequence[int]) -> None:
        """From the result in the run's folder, or at step 0 from what the run starts with. Once
        `signals` holds one, it gives up. Any failure ends the sheet, and training goes on."""
        began, step, device = time.monotonic(), self._history.step, network.spec.device
        cause = self._try_to_add(network, signals)
        how = ", drawn in int4 to fit" if self._is_rounded() else ""
        has_moved = network.lm_head.weight.device.type != device.type
        # Twice the estimate, since a step that runs out of memory would end the run.
        need = self._need.runtime + 2 * (self._need.optimiser + self._need.activations)
        if cause or has_moved or self._is_full or memory.share(device, self._processes) < need:
            self.close()
        if has_moved:
            network.to(device)
        if cause:
            self._is_on = False
            log.warning(Message(f"The sheet of samples is left out from step {step:,} on: ", cause))
        elif not self._spent and not signals:
            log.info("Watch it learn in %s%s.", samples.sheet_path(self._output), how)
        self._spent += time.monotonic() - began

    def _try_to_add(self, network: Network, signals: Sequence[int]) -> str | None:
        """Returns the cause of a failure. The error itself would keep the engine's tensors."""
        try:
            with _without_notes():
                if self._must_make_room(network.spec.device):
                    network.to(_HOST)
                results = self._draw(*self._present(), self._requests, signals)
            self._save_row(results)
        except _Stopped:
            pass
        except (EmuError, RuntimeError, MemoryError) as error:
            if isinstance(error, DoesNotFitError | OutOfMemoryError) or is_out_of_memory(error):
                return "there is no memory for sampling beside the training."
            return error.message if isinstance(error, EmuError) else str(error)
        return None

    def _must_make_room(self, device: torch.device) -> bool:
        """Where a card is tight for both copies, the trainer's waits in host memory if it can."""
        return (
            self._pipeline is None
            and self._processes.size == 1
            and KINDS[device.type].own_memory
            and available(_HOST) > 1.5 * self._need.weights
            and not samples.fits(self._base, self._requests, margin=0.25)
        )

    def make_samples(self) -> None:
        """Once the result is saved and the trainer is gone."""
        if self._is_rounded():  # It may now fit as it is.
            self.close()
        try:
            results = self._draw(*self._present(), self._requests)
            samples.mark(self._output)
            self._plan.save_samples(self._requests, results, partial(self._draw, self._base, ()))
            if samples.drawn_steps(self._output):
                self._save_row(results)
        finally:
            self.close()

    def _is_rounded(self) -> bool:
        """Whether the engine had to quantise a base that the trainer does not."""
        return self._pipeline is not None and self._pipeline.options.quantize != self._base.quantize

    def _save_row(self, results: Sequence[Result]) -> None:
        model = self._plan.checkpoint.name
        samples.add_to_sheet(self._output, model, self._requests, results, self._history)

    @property
    def _base(self) -> ModelOptions:
        return replace(self._plan.model, lora=None)

    def _present(self) -> tuple[ModelOptions, Sequence[Lora]]:
        """The model and the adapters that give the present step."""
        folder = str(self._output.absolute())
        if self._history.step == 0:
            return self._base, self._plan.model.lora or ()
        if self._is_full:
            return replace(self._base, model=folder, revision=None), ()
        return self._base, [Lora(folder)]

    def _draw(
        self,
        model: ModelOptions,
        adapters: Sequence[Lora],
        requests: Sequence[Request],
        signals: Sequence[int] = (),
    ) -> list[Result]:
        self._pipeline = self._pipeline or samples.load_pipeline(model, requests)
        self._pipeline.set_adapters(adapters)
        with closing(self._pipeline.stream(requests)) as events:
            results = collect_results(takewhile(lambda _: not signals, events))
        if len(results) < len(requests):
            raise _Stopped
        return results

    def close(self) -> None:
        if self._pipeline is not None:
            self._pipeline.close()
        self._pipeline = None
        release_memory()


def release_memory() -> None:
    gc.collect()  # hooks and compiled code form cycles
    torch.cuda.empty_cache()


@contextmanager
def _without_notes() -> Iterator[None]:
    """They would be repeated at every evaluation, and the samples at the end give them once."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
