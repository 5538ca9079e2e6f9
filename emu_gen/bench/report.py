"""One figure of a run, as a line of text or as JSON."""

import operator
from dataclasses import asdict, dataclass
from typing import Any

_RELATIONS = {"≥": operator.ge, "≤": operator.le, ">": operator.gt, "<": operator.lt}


@dataclass(frozen=True)
class Figure:
    id: str  # for programs and for the targets. It is unique within a section
    label: str  # for people. It makes sense without the figures around it
    value: float | None  # None where it was left out, and then `detail` says why
    unit: str = ""
    target: tuple[str, float] | None = None
    kind: str = "measured"  # or "projected", or "failed"
    detail: str = ""
    section: str = ""

    @property
    def met(self) -> bool | None:
        if self.target is None or self.value is None:
            return None
        relation, bound = self.target
        return bool(_RELATIONS[relation](self.value, bound))

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"met": self.met}

    def line(self) -> str:
        """The value comes first, so that lines printed one at a time still form columns."""
        remarks = [self.kind] * (self.kind != "measured") + [self.detail] * bool(self.detail)
        if self.target is not None and self.value is not None:
            relation, bound = self.target
            remarks.append(f"target {relation} {bound:g}: {'met' if self.met else 'MISSED'}")
        line = f"{_number(self.value):>9} {self.unit:<8} {self.label}"
        return f"{line} ({'; '.join(remarks)})" if remarks else line


def left_out(reason: str) -> list[Figure]:
    """What stands for a whole section that cannot be measured."""
    return [Figure("left_out", "this section is left out", None, detail=reason)]


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
