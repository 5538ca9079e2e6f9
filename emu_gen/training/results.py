"""What a run leaves to be used: its last step in its folder, and its best step in `best` there."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from emu_gen.io.terminal import shell_words
from emu_gen.training import output
from emu_gen.training.network import Network
from emu_gen.training.origin import Origin
from emu_gen.training.processes import Processes
from emu_gen.training.state import RunState

if TYPE_CHECKING:
    from emu_gen.training.run import RunPlan


class Best(NamedTuple):
    loss: float  # held out
    step: int
    path: Path | None = None  # None where its weights are not kept


class Results:
    """All processes must write together."""

    def __init__(self, plan: "RunPlan", state: RunState, processes: Processes) -> None:
        self._plan, self._state, self._processes = plan, state, processes

    @property
    def best(self) -> Best | None:
        """The earliest with the lowest loss. After `kill -9`, it may lie beyond the checkpoint."""
        state = self._state
        found = [Best(one.loss, one.step) for one in state.history.evaluations]
        if (kept := state.origins.get(state.best_folder)) and kept.held_out_loss is not None:
            found = [one for one in found if one.step != kept.step]
            found.append(Best(kept.held_out_loss, kept.step, state.best_folder))
        return min(found, default=None)

    def write_last(self, network: Network) -> None:
        state = self._state
        written = state.origins.get(state.output)
        if written is None or written.step != state.history.step:
            self._write(network, state.output)

    def write_if_best(self, network: Network) -> None:
        state = self._state
        if (best := self.best) and best.step == state.history.step and not best.path:
            self._processes.on_first(state.check_best_folder)
            self._write(network, state.best_folder)

    def _write(self, network: Network, folder: Path) -> None:
        plan, state, step = self._plan, self._state, self._state.history.step
        origin = Origin(
            run=state.run_id,
            step=step,
            steps=plan.hyperparameters.steps,
            held_out_loss=state.history.held_out_loss_at(step),
            examples=plan.split.digest,
            held_out=[plan.split.keys[index] for index in plan.split.held_out],
        )
        with output.staged(state.folder / "unfinished", folder, self._processes) as staging:
            output.write(
                network, plan.checkpoint, plan.own_settings, origin, staging, self._processes
            )
        state.origins[folder] = origin

    def advice(self) -> str:
        """Which step was the best, and how to use it and the last one."""
        state, best, step = self._state, self.best, self._state.history.step
        use_last = f"Use step {step:,} with {self._flags(state.output)}"
        if best is None:
            return f"No example is held out, so the best step is not known.\n{use_last}"
        if best.step == step:
            use_it = f"Use it with {self._flags(state.output)}"
            return f"Step {step:,}, the latest, was the best.\n{use_it}"
        if best.path:
            return f"{self.advice_on_best()}\n{use_last}"
        if best.step:
            gone = f"{state.best_folder} does not hold it"
            return f"Step {best.step:,} was the best, but {gone}.\n{use_last}"
        if len(state.history.evaluations) == 1:
            return f"No step has been evaluated yet.\n{use_last}"
        return (
            "No step had a lower held-out loss than the start, so none is kept as the best. A "
            f"lower --learning-rate or more examples may help.\n{use_last}"
        )

    def advice_on_best(self) -> str:
        """Empty if no best step is kept."""
        if (best := self.best) is None or not best.path:
            return ""
        return (
            f"Step {best.step:,} was the best, with a held-out loss of {best.loss:.4f}.\n"
            f"Use it with {self._flags(best.path)}"
        )

    def _flags(self, folder: Path) -> str:
        if self._plan.hyperparameters.rank is None:
            return shell_words("--model", str(folder))
        return shell_words("--model", str(self._plan.model.model), "--lora", str(folder))
