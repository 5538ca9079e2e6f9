"""The training loop."""

import logging
import math
import signal

import torch

from emu_gen.errors import EmuError
from emu_gen.io.progress import ProgressBar
from emu_gen.io.signals import deferring_interrupts
from emu_gen.training.history import Evaluation, History, plot
from emu_gen.training.network import Network
from emu_gen.training.objective import Objective
from emu_gen.training.options import Hyperparameters
from emu_gen.training.processes import Processes, whole
from emu_gen.training.state import RunState

log = logging.getLogger("emu_gen")

PLOT_FILE = "loss.png"
_EVALUATIONS = 10
_WARM_UP = 0.05  # of the steps
_MAX_GRADIENT_NORM = 1.0


class Trainer:
    def __init__(self, network: Network, objective: Objective, processes: Processes) -> None:
        self.network, self._objective, self._processes = network, objective, processes
        self._parameters = list(network.trained().values())
        # The fused update allocates nothing, where the default one copies all the moments.
        self.optimiser = torch.optim.AdamW(
            self._parameters, betas=(0.9, 0.95), weight_decay=0, fused=True
        )

    def step(self, step: int, learning_rate: float) -> float:
        """Returns the step's loss over all processes."""
        processes, total = self._processes, torch.zeros((), device=self.network.spec.device)
        for loss in self._objective.losses(self.network, step):
            (loss * processes.size).backward()  # FSDP averages over the processes
            total += loss.detach()
        norm = whole(torch.nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM))
        if not math.isfinite(norm):
            processes.agreed_error = EmuError(
                "the gradient is no longer finite. Train again with a lower --learning-rate."
            )
            raise processes.agreed_error
        self.optimiser.param_groups[0]["lr"] = learning_rate
        self.optimiser.step()
        self.optimiser.zero_grad()
        return processes.sum([total.item()])[0]

    @torch.no_grad()
    def evaluate(self, history: History) -> None:
        """Adds the held-out loss to `history`."""
        if losses := self._objective.evaluate(self.network):
            history.evaluations.append(Evaluation(len(history.losses), *losses))
            if self._processes.size > 1:  # FSDP leaves the head gathered for a backward pass
                self.network.reshard()  # type: ignore[operator]


def learning_rate_at(step: int, steps: int, peak: float) -> float:
    """A linear warm-up, then a cosine down to a tenth of the peak. `step` counts from 0."""
    rising = (step + 1) / math.ceil(_WARM_UP * steps)
    return peak * min(rising, 0.55 + 0.45 * math.cos(math.pi * step / steps))


def run_steps(trainer: Trainer, h: Hyperparameters, state: RunState, processes: Processes) -> None:
    """Goes on from `state`. On SIGTERM or Ctrl-C it saves, and then the signal takes its course."""
    history = state.history
    if done := len(history.losses):
        state.restore(trainer.network, trainer.optimiser)
        log.info("Resuming after step %d of %d.", done, h.steps)
    else:
        trainer.evaluate(history)
    hidden = not processes.is_first
    bar = ProgressBar(desc="Training", initial=done, total=h.steps, unit="step", disable=hidden)
    with deferring_interrupts() as signals, bar:
        for step in range(done, h.steps):
            rate = learning_rate_at(step, h.steps, h.learning_rate)
            history.losses.append(trainer.step(step, rate))
            done = step + 1
            if done == h.steps or done % math.ceil(h.steps / _EVALUATIONS) == 0:
                trainer.evaluate(history)
            bar.set_postfix_str(_summary(history), refresh=False)
            bar.update()
            is_stopping = processes.sum([len(signals)])[0] > 0
            if is_stopping or done % h.save_every == 0:
                state.save(trainer.network, trainer.optimiser)
                processes.on_first(lambda: plot(history, state.output / PLOT_FILE))
            if is_stopping:
                log.warning("Saved step %d of %d. The same command resumes.", done, h.steps)
                signals.append(signal.SIGTERM)  # where only another process had the signal
                break
    if done < h.steps:  # the signal was ignored, but the run is not finished
        raise KeyboardInterrupt


def _summary(history: History) -> str:
    recent = history.losses[-10:]
    held_out = f", held out {history.evaluations[-1].loss:.4f}" if history.evaluations else ""
    return f"loss {sum(recent) / len(recent):.4f}{held_out}"
