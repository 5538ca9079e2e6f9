"""The figures of a run, as a table or as JSON."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

_RELATIONS = {"≥": operator.ge, "≤": operator.le, ">": operator.gt, "<": operator.lt}


@dataclass(frozen=True)
class Figure:
    measure: str
    value: float | None  # None where it was left out, and then `unit` says why
    unit: str
    target: tuple[str, float] | None = None
    kind: str = "measured"  # or "projected", or "failed"
    section: str = ""

    @property
    def met(self) -> bool | None:
        if self.target is None or self.value is None:
            return None
        return bool(_RELATIONS[self.target[0]](self.value, self.target[1]))

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"met": self.met}


def left_out(reason: str) -> list[Figure]:
    """What stands for a whole section that cannot be measured."""
    return [Figure("all", None, reason)]


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(figures: Sequence[Figure]) -> str:
    lines, width = [], max((len(figure.measure) for figure in figures), default=0)
    for section, part in itertools.groupby(figures, lambda figure: figure.section):
        lines += ["", section]
        for figure in part:
            remarks = [figure.kind] * (figure.kind != "measured")
            if figure.target is not None and figure.value is not None:
                verdict = "met" if figure.met else "MISSED"
                remarks.append(f"target {figure.target[0]} {figure.target[1]:g}: {verdict}")
            amount = f"{_number(figure.value):>8} {figure.unit:<10}"
            lines.append(f"  {figure.measure:<{width}} {amount} {', '.join(remarks)}".rstrip())
    return "\n".join(lines)
