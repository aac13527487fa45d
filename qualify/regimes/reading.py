"""What one side's analysis found, and where it gave up."""

from dataclasses import dataclass, field

import numpy as np

from qualify.regimes.expressions import Expression, Number


@dataclass(frozen=True)
class Condition:
    side: str
    text: str
    where: str  # A line of code, or a node.


@dataclass
class Reading:
    side: str
    conditions: dict[Condition, np.ndarray] = field(default_factory=dict)  # Where each one holds.
    gaps: dict[str, str] = field(default_factory=dict)  # The first of each kind.
    _seen: set[tuple[Number, Number]] = field(default_factory=set)

    def note(self, holds: Number, where: str, reached: Number = True) -> None:
        """`reached` is true at the shapes whose path leads to this place."""
        if (
            isinstance(holds, Expression)
            and reached is not False
            and (holds, reached) not in self._seen
        ):
            self._seen.add((holds, reached))
            key, truth = Condition(self.side, holds.text, where), holds.values.astype(bool)
            truth = truth & reached.values if isinstance(reached, Expression) else truth
            self.conditions[key] = truth | self.conditions.get(key, False)

    def give_up(self, why: str, where: str = "") -> None:
        self.gaps.setdefault(why, f"{self.side} {why}{f' at {where}' if where else ''}")
