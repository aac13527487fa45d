"""The records of what one case showed: a `Deviation` for each output, and a `Result` for all.

A case is one batch of inputs, run through both PyTorch and the ONNX file.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ..arrays import Shape, describe_shape
from .agreement import Agreement, DecisionCheck

MEASURED = ("", "value", "decision")  # Any other fault leaves no error to measure.
DRAWN = "drawn"  # The group of the cases that the sweep over content adds.


@dataclass(frozen=True)
class Deviation:
    """How one output of the file differs from PyTorch's on one case."""

    output: str
    fault: str  # "" for none, or "value", "decision", "non-finite", "shape" or "crash".
    summary: str  # A sentence on the fault, or on the element that is worst for its limit.
    error: float = 0.0  # The largest absolute error, wherever it is.
    ratio: float = 0.0  # The largest error as a multiple of its limit. Over 1 is past the limit.
    limit: float = 0.0  # The limit where `ratio` is largest.
    of_row: bool = False  # Whether `limit` is a share of a row's size, and not an element's limit.
    why: str = ""  # Where the limit comes from, in words.
    agreement: Agreement = field(default_factory=Agreement)  # The tally of its decisions.
    judged: bool = True  # False where PyTorch's own noise is too large to tell right from wrong.
    misses: list[int] = field(default_factory=list)  # The rows that are past the limit.
    # In a quantised run, two lists: each row's worst element's error, and each whole row's error.
    by_row: list[list[float]] = field(default_factory=list)
    sums: list[list[float]] = field(default_factory=list)  # By channel, from sums.py.
    first_step: int = 0  # In a loop: the first step with a fault.
    by_stretch: list[float] = field(default_factory=list)  # In a loop: `ratio` along the steps.
    row_ratios: list[float] = field(default_factory=list)  # Each row's `ratio`, unless it has many.

    @property
    def measured(self) -> bool:
        """Whether the values could be compared, so that `error` and `ratio` mean something."""
        return self.fault in MEASURED


def _severity(deviation: Deviation) -> tuple[bool, bool, float]:
    """Return a sort key: a fault that left nothing to measure is worst, then any other fault."""
    return not deviation.measured, bool(deviation.fault), deviation.ratio


@dataclass(frozen=True)
class Result:
    """How all the outputs of the file differ from PyTorch's on one case."""

    deviations: list[Deviation]  # Of the file as it is.
    shape: Shape = field(default_factory=dict)
    id: str = ""
    group: str = ""  # The case's group in the plan, such as "samples" or "padding".
    sample: bool = False  # Whether its rows are real inputs that the user gave.
    inside: bool = True  # Whether the file must serve it: `axes` holds it, and it has no NaN.
    # For a quantised file: the deviations of its graph with the Q/DQ pairs taken out.
    without_qdq: list[Deviation] = field(default_factory=list)
    # The model's branches on values that only this case sends the other way.
    turns: list[str] = field(default_factory=list)
    place: str = ""  # In a loop: the step and the ONNX file at which a fault first shows.
    new_inputs: int = 0  # Its distinct inputs that no earlier case, trace or calibration had.

    @classmethod
    def of_crash(cls, message: str) -> Result:
        """Return the result of a case on which the runtime gave no outputs."""
        return cls([Deviation("", "crash", message)])

    @property
    def where(self) -> str:
        """The case's shape in words and, in a loop, where a fault first shows."""
        shape = describe_shape(self.shape)
        return f"{shape}, first {self.place}" if self.place else shape

    @property
    def graph_is_wrong(self) -> bool:
        """Whether a fault stays when the rounding is taken out."""
        return any(deviation.fault for deviation in self.without_qdq)

    @property
    def worst(self) -> Deviation:
        """The deviation to report. A fault of the graph comes before any that rounding causes."""
        deviations = self.without_qdq if self.graph_is_wrong else self.deviations
        return max(deviations, key=_severity)

    @property
    def fault(self) -> str:
        """The worst deviation's fault, or "" if the case passed."""
        return self.worst.fault

    @property
    def judged(self) -> bool:
        """Whether the case counts: it failed, or no output was too noisy to judge."""
        if self.fault:
            return True
        return all(deviation.judged for deviation in (*self.deviations, *self.without_qdq))

    @property
    def error(self) -> float:
        """The largest absolute error in any output of the file as it is."""
        return max(deviation.error for deviation in self.deviations)

    @property
    def agreement(self) -> Agreement:
        """The tally of all outputs' decisions, whose examples name this case."""

        def naming_this_case(checks: list[DecisionCheck]) -> list[DecisionCheck]:
            return [replace(check, shape=self.shape, case=self.id) for check in checks]

        total = Agreement.over(deviation.agreement for deviation in self.deviations)
        return replace(
            total, closest=naming_this_case(total.closest), flipped=naming_this_case(total.flipped)
        )
