"""The losses of a run, and their plot."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from emu_gen.io.files import write_whole


class Evaluation(NamedTuple):
    step: int
    loss: float  # nats a token of the held-out answers, over the whole vocabulary
    nats_per_code: float  # of their codes, over the codebook alone, as `score` gives it


@dataclass
class History:
    losses: list[float] = field(default_factory=list)  # one for each step that is done
    evaluations: list[Evaluation] = field(default_factory=list)

    @property
    def step(self) -> int:
        """How many are done."""
        return len(self.losses)

    def held_out_loss_at(self, step: int) -> float | None:
        return next((one.loss for one in self.evaluations if one.step == step), None)


def plot(history: History, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(history.losses) + 1), history.losses, linewidth=0.8, label="training")
    if history.evaluations:
        steps, losses, _ = zip(*history.evaluations, strict=True)
        axes.plot(steps, losses, marker="o", markersize=3, label="held out")
    axes.set(xlabel="step", ylabel="loss (nats a token)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(content := io.BytesIO(), format="png", dpi=110)
    write_whole(path, content.getvalue())
