"""The figures of a run, as a table or as JSON."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

_RELATIONS = {"≥": operator.ge, "≤": operator.le, ">": operator.gt, "<": operator.lt}


@dataclass(frozen=True)
class Row:
    measure: str
    value: float | None  # None where it was left out, and then `unit` says why
    unit: str
    target: tuple[str, float] | None = None
    kind: str = "measured"  # or "projected", or "computed"
    section: str = ""

    @property
    def met(self) -> bool | None:
        if self.target is None or self.value is None:
            return None
        return bool(_RELATIONS[self.target[0]](self.value, self.target[1]))

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"met": self.met}


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(rows: Sequence[Row]) -> str:
    lines, width = [], max((len(row.measure) for row in rows), default=0)
    for section, part in itertools.groupby(rows, lambda row: row.section):
        lines += ["", section]
        for row in part:
            remarks = [row.kind] * (row.kind != "measured")
            if row.target is not None and row.value is not None:
                verdict = "met" if row.met else "MISSED"
                remarks.append(f"target {row.target[0]} {row.target[1]:g}: {verdict}")
            figure = f"{_number(row.value):>8} {row.unit:<10}"
            lines.append(f"  {row.measure:<{width}} {figure} {', '.join(remarks)}".rstrip())
    return "\n".join(lines)
