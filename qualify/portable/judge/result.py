"""What one case showed."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ..arrays import Shape, describe_shape
from .agreement import Agreement

MEASURED = ("", "value", "decision")  # Any other fault leaves no error to measure.
DRAWN = "drawn"  # The group of the cases that the sweep over content adds.


@dataclass(frozen=True)
class Deviation:
    """One output against PyTorch's, told by the element that is worst for its limit."""

    output: str
    fault: str  # "", "value", "decision", "non-finite", "shape" or "crash"
    summary: str
    error: float = 0.0  # The largest absolute error, wherever it is.
    ratio: float = 0.0
    limit: float = 0.0
    of_row: bool = False  # The limit is then a share of a row's size.
    why: str = ""  # The limit's own sentence.
    agreement: Agreement = field(default_factory=Agreement)
    judged: bool = True  # False where PyTorch's own noise is too large to tell right from wrong.
    misses: list[int] = field(default_factory=list)  # The rows that are past the limit.
    by_row: list[list[float]] = field(default_factory=list)  # For INT8: see `UsualError`.
    sums: list[list[float]] = field(default_factory=list)
    first_step: int = 0  # In a loop: the first with a fault.
    by_stretch: list[float] = field(default_factory=list)  # And its `ratio` along the steps.
    row_ratios: list[float] = field(default_factory=list)  # Each row's `ratio`, unless it has many.

    @property
    def measured(self) -> bool:
        return self.fault in MEASURED


def _worst(deviations: list[Deviation]) -> Deviation:
    return max(deviations, key=lambda d: (not d.measured, bool(d.fault), d.ratio))


@dataclass(frozen=True)
class Result:
    deviations: list[Deviation]  # Of the file as it is.
    shape: Shape = field(default_factory=dict)
    id: str = ""
    group: str = ""
    sample: bool = False  # Its rows are the entry's real inputs.
    inside: bool = True  # Whether the file must serve it: `axes` holds it, and it has no NaN.
    unrounded: list[Deviation] = field(default_factory=list)  # With its Q/DQ pairs taken out.
    turns: list[str] = field(default_factory=list)  # Branches on values that only it turns.
    place: str = ""  # In a loop: the step and the part at which a fault first shows.
    new_inputs: int = 0  # Its distinct inputs that no earlier case, trace or calibration had.

    @classmethod
    def of_crash(cls, message: str) -> Result:
        return cls([Deviation("", "crash", message)])

    @property
    def where(self) -> str:
        return describe_shape(self.shape) + (f", first {self.place}" if self.place else "")

    @property
    def graph_is_wrong(self) -> bool:
        """Whether a fault stays when the rounding is taken out."""
        return any(deviation.fault for deviation in self.unrounded)

    @property
    def worst(self) -> Deviation:
        return _worst(self.unrounded if self.graph_is_wrong else self.deviations)

    @property
    def fault(self) -> str:
        return self.worst.fault

    @property
    def judged(self) -> bool:
        return bool(self.fault) or all(d.judged for d in (*self.deviations, *self.unrounded))

    @property
    def error(self) -> float:
        return max(deviation.error for deviation in self.deviations)

    @property
    def agreement(self) -> Agreement:
        total = Agreement.over(deviation.agreement for deviation in self.deviations)
        closest, flipped = (
            [
                replace(decision_check, shape=self.shape, case=self.id)
                for decision_check in decision_checks
            ]
            for decision_checks in (total.closest, total.flipped)
        )
        return replace(total, closest=closest, flipped=flipped)
