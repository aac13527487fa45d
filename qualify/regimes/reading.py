"""The conditions on sizes that were found in one side, and where its analysis gave up.

A side is PyTorch's code or the ONNX graph. A condition, such as `length > 512`, is kept with a
boolean array that says at which shapes of the declared range it holds.
"""

from dataclasses import dataclass, field

import numpy as np

from qualify.regimes.expressions import Expression, Number


@dataclass(frozen=True)
class Condition:
    """A test of sizes that may change a side's path, as a report describes it."""

    side: str
    text: str  # Such as "length > 512".
    where: str  # A line of code, or a node.


@dataclass
class Reading:
    """Collects what the analysis of one side finds."""

    side: str  # As a message names it, such as "PyTorch".
    conditions: dict[Condition, np.ndarray] = field(default_factory=dict)  # Where each one holds.
    # For each reason to give up, a message about the first place at which it arose.
    gaps: dict[str, str] = field(default_factory=dict)
    _seen: set[tuple[Number, Number]] = field(default_factory=set)

    def note(self, holds: Number, where: str, reached: Number = True) -> None:
        """Record a condition, unless it is the same at every shape or is recorded already.

        `reached` is true at the shapes whose path leads to this place. At all others the condition
        is never tested, and counts as false.
        """
        if not isinstance(holds, Expression) or reached is False or (holds, reached) in self._seen:
            return
        self._seen.add((holds, reached))
        truth = holds.values.astype(bool)
        if isinstance(reached, Expression):
            truth = truth & reached.values
        condition = Condition(self.side, holds.text, where)
        self.conditions[condition] = truth | self.conditions.get(condition, False)

    def give_up(self, why: str, where: str = "") -> None:
        """Record a gap for the user. `why` follows the side's name, as "has a loop" does."""
        place = f" at {where}" if where else ""
        self.gaps.setdefault(why, f"{self.side} {why}{place}")
