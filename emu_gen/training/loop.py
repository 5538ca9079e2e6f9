"""The training loop."""

import logging
import math
import signal
from collections.abc import Sequence

import torch
from tqdm import tqdm

from emu_gen.errors import EmuError
from emu_gen.io.signals import deferring_interrupts
from emu_gen.training import batches
from emu_gen.training.batches import EncodedExample, TokenSequence
from emu_gen.training.history import Evaluation, History, plot
from emu_gen.training.network import Network
from emu_gen.training.options import Hyperparameters
from emu_gen.training.processes import Processes, whole
from emu_gen.training.state import RunState

log = logging.getLogger("emu_gen")

PLOT_FILE = "loss.png"
_EVALUATIONS = 10
_WARM_UP = 0.05  # of the steps
_MAX_GRADIENT_NORM = 1.0


class Trainer:
    def __init__(self, network: Network, processes: Processes) -> None:
        self.network, self._processes = network, processes
        self._parameters = list(network.trained().values())
        # The fused update allocates nothing, where the default one copies all the moments.
        self.optimiser = torch.optim.AdamW(
            self._parameters, betas=(0.9, 0.95), weight_decay=0, fused=True
        )

    def step(self, batch: Sequence[TokenSequence], learning_rate: float) -> float:
        """Every process is given the whole batch. Returns its loss, in nats a token."""
        processes, device = self._processes, self.network.spec.device
        tokens, total = sum(len(one.answer) for one in batch), torch.zeros((), device=device)
        for sequences in batches.micro_batches(batch, processes.rank, processes.size):
            loss = self.network(*batches.collate(sequences, device))[0] / tokens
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
    def evaluate(self, sequences: Sequence[TokenSequence]) -> tuple[float, float]:
        """Nats a token, and nats a code over the codebook alone."""
        processes, spec = self._processes, self.network.spec
        first_code, sums = spec.config.first_code, torch.zeros(2, device=spec.device)
        for some in batches.micro_batches(sequences, processes.rank, processes.size):
            sums += self.network(*batches.collate(some, spec.device, first_code))
        if processes.size > 1:  # FSDP leaves the head gathered for a backward pass
            self.network.reshard()  # type: ignore[operator]
        loss, code_loss = processes.sum(sums.tolist())
        codes = sum(int((one.answer >= first_code).sum()) for one in sequences)
        return loss / sum(len(one.answer) for one in sequences), code_loss / max(codes, 1)


def learning_rate_at(step: int, steps: int, peak: float) -> float:
    """A linear warm-up, then a cosine down to a tenth of the peak. `step` counts from 0."""
    rising = (step + 1) / math.ceil(_WARM_UP * steps)
    return peak * min(rising, 0.55 + 0.45 * math.cos(math.pi * step / steps))


def run_steps(
    trainer: Trainer,
    training: Sequence[EncodedExample],
    held_out: Sequence[EncodedExample],
    h: Hyperparameters,
    state: RunState,
    processes: Processes,
) -> None:
    """Goes on from `state`. On SIGTERM or Ctrl-C it saves, and then the signal takes its course."""
    history = state.history

    def evaluate() -> None:
        if held_out:
            losses = trainer.evaluate([one.conditional for one in held_out])
            history.evaluations.append(Evaluation(len(history.losses), *losses))

    if done := len(history.losses):
        state.restore(trainer.network, trainer.optimiser)
        log.info("Resuming after step %d of %d.", done, h.steps)
    else:
        evaluate()
    hidden = None if processes.is_first else True
    with (
        deferring_interrupts() as signals,
        tqdm(desc="Training", initial=done, total=h.steps, unit="step", disable=hidden) as bar,
    ):
        for step in range(done, h.steps):
            batch = batches.batch_for_step(training, step, h.batch_size, h.unconditional, h.seed)
            rate = learning_rate_at(step, h.steps, h.learning_rate)
            history.losses.append(trainer.step(batch, rate))
            done = step + 1
            if done == h.steps or done % math.ceil(h.steps / _EVALUATIONS) == 0:
                evaluate()
                if bar.disable:  # as in a log file
                    log.info("Step %d of %d: %s.", done, h.steps, _summary(history))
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
