"""The training loop."""

import logging
import math
import signal
from collections.abc import Sequence

import torch

from emu_gen.errors import EmuError
from emu_gen.io.progress import ProgressBar
from emu_gen.io.signals import deferring_interrupts
from emu_gen.training.history import Evaluation, History, plot
from emu_gen.training.network import Network
from emu_gen.training.objective import Objective
from emu_gen.training.options import Hyperparameters
from emu_gen.training.processes import Processes, whole
from emu_gen.training.results import Results
from emu_gen.training.sampler import Sampler
from emu_gen.training.state import RunState

log = logging.getLogger("emu_gen")

PLOT_FILE = "loss.png"
_EVALUATIONS = 10
_WARM_UP = 0.05  # of the steps
_MAX_GRADIENT_NORM = 1.0


class NotFiniteError(EmuError):
    """Every process raises it, before the weights in question are saved."""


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
        [step_loss] = processes.sum([total.item()])
        self._check_finite(step, step_loss, float(norm))
        self.optimiser.param_groups[0]["lr"] = learning_rate
        self.optimiser.step()
        self.optimiser.zero_grad()
        return step_loss

    @torch.no_grad()
    def evaluate(self, history: History) -> None:
        """Adds the held-out loss to `history`."""
        if losses := self._objective.evaluate(self.network):
            self._check_finite(history.step, *losses)
            history.evaluations.append(Evaluation(history.step, *losses))
            if self._processes.size > 1:  # FSDP leaves the head gathered for a backward pass
                self.network.reshard()  # type: ignore[operator]

    def _check_finite(self, done: int, *numbers: float) -> None:
        if not all(map(math.isfinite, numbers)):
            self._processes.agreed_error = NotFiniteError(
                f"the loss or its gradient is no longer finite after step {done:,}. Train again "
                "with a lower --learning-rate, in a new folder."
                if done
                else "the loss or its gradient is not finite before any training, so the weights "
                "of the model or of --lora are at fault."
            )
            raise self._processes.agreed_error


def learning_rate_at(step: int, steps: int, peak: float) -> float:
    """A linear warm-up, then a cosine down to a tenth of the peak. `step` counts from 0."""
    rising = (step + 1) / math.ceil(_WARM_UP * steps)
    return peak * min(rising, 0.55 + 0.45 * math.cos(math.pi * step / steps))


def run_steps(
    trainer: Trainer,
    h: Hyperparameters,
    state: RunState,
    results: Results,
    sampler: Sampler,
    processes: Processes,
) -> None:
    """Goes on from `state`. On SIGTERM or Ctrl-C it saves, and then the signal takes its course."""
    history, network, interval = state.history, trainer.network, math.ceil(h.steps / _EVALUATIONS)
    if saved := history.step:
        state.restore(network, trainer.optimiser)
        log.info("Resuming after step %d of %d.", saved, h.steps)
        results.write_last(network)
    else:
        trainer.evaluate(history)

    def save() -> None:
        nonlocal saved
        if history.step > saved:
            state.save(network, trainer.optimiser)
            results.write_last(network)
            processes.on_first(lambda: plot(history, state.output / PLOT_FILE))
        saved = history.step

    def is_stopping(signals: Sequence[int]) -> bool:
        return processes.sum([len(signals)])[0] > 0

    hidden = not processes.is_first
    bar = ProgressBar(desc="Training", initial=saved, total=h.steps, unit="step", disable=hidden)
    with deferring_interrupts() as signals, bar:
        for step in range(saved, h.steps):
            if step % interval == 0 and processes.on_first(sampler.is_due):
                bar.set_postfix_str("drawing samples")
                if step:
                    results.write_last(network)
                processes.on_first(lambda: sampler.add_to_sheet(network, signals))
                if is_stopping(signals):
                    break
            history.losses.append(
                trainer.step(step, learning_rate_at(step, h.steps, h.learning_rate))
            )
            if history.step == h.steps or history.step % interval == 0:
                trainer.evaluate(history)
                results.write_if_best(network)
            bar.set_postfix_str(_summary(history), refresh=False)
            bar.update()
            if history.step % h.save_every == 0:
                save()
            if is_stopping(signals):
                break
        if is_stopping(signals):
            save()
            bar.close()
            if saved:
                stopped = f"Saved step {saved} of {h.steps}. The same command resumes."
                log.warning("%s %s", stopped, results.advice())
            signals.append(signal.SIGTERM)  # where only another process had the signal
    if history.step < h.steps:  # the signal was ignored, but the run is not finished
        raise KeyboardInterrupt
    results.write_last(network)
    processes.on_first(lambda: plot(history, state.output / PLOT_FILE))


def _summary(history: History) -> str:
    recent = history.losses[-10:]
    held_out = f", held out {history.evaluations[-1].loss:.4f}" if history.evaluations else ""
    return f"loss {sum(recent) / len(recent):.4f}{held_out}"
