"""What a user acts on: a class, a transcript, a direction. `Decision` is public."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any, NamedTuple, Sequence

import numpy as np

from ..arrays import Arrays
from . import decisions


class Pair(NamedTuple):
    """One output from both sides, in one shape of two or more axes. Padding holds zeros."""

    wanted: np.ndarray
    got: np.ndarray
    valid: np.ndarray
    limit: np.ndarray
    least_cosine: float


class DecisionChecks(NamedTuple):
    """Decisions, in parallel arrays."""

    place: np.ndarray
    expected: np.ndarray
    actual: np.ndarray
    margin: np.ndarray  # How far PyTorch was from deciding otherwise.
    differs: np.ndarray
    tied: np.ndarray
    classes: np.ndarray | None = None  # Each side's, in two columns. -1 counts for no class.


class Decision:
    """Subclass it and define `decide`. The class is copied into the bundle for the replay."""

    picks_class = False
    spells_text = False
    by_vector = False  # Whether each vector along the last axis is decided alone.
    class_mark = 0.0  # The least agreement within each class that its rulings name.
    least_scale = 0.0
    shares_a_unit = False  # Whether it reads a vector's elements against each other.
    decides = True
    needs_decision_checks = False  # Whether a case without rulings compares nothing at all.
    index_outputs: Sequence[str] = ()  # Other outputs, which only say where this one's values go.

    @staticmethod
    def named(name: str, **settings: Any) -> Decision:
        """A built-in decision."""
        decision = restore(name, settings)
        for key in (key for key in settings if not hasattr(type(decision), key)):
            raise TypeError(f"the decision {name!r} has no setting {key!r}")
        return decision

    def decide(self, row: np.ndarray) -> Any:
        """What one row of the output means. It comes without its padding."""
        raise NotImplementedError(f"{type(self).__name__} must define decide()")

    def misfit(self, outputs: np.ndarray) -> str:
        """Why the decision cannot be read from a batch of PyTorch's outputs, if it cannot."""
        return ""

    def predict(self, row: np.ndarray, labels: Sequence[str]) -> Any:
        """The decision, in the words of the task's labels."""
        return self.decide(row)

    def dense_values(self, name: str, sides: Sequence[Arrays]) -> list[np.ndarray]:
        """The output of each side, in a form that can be compared element by element."""
        return [side[name] for side in sides]

    def decision_checks(self, pair: Pair) -> DecisionChecks:
        """One ruling a row. It is a tie if the rows are much closer than their limit."""
        rows = np.flatnonzero(pair.valid.reshape(len(pair.valid), -1).any(axis=-1))
        expected, actual = (
            np.array([as_text(self.decide(unpadded(side[at], pair.valid[at]))) for at in rows], str)
            for side in (pair.wanted, pair.got)
        )
        close = (np.abs(pair.got - pair.wanted) <= pair.limit / 2).reshape(len(pair.got), -1)
        margin = np.full(len(rows), np.inf)
        return DecisionChecks(
            rows[:, None], expected, actual, margin, expected != actual, close[rows].all(1)
        )

    def worded(self, choice: Any, labels: Sequence[str]) -> Any:
        """One side of a ruling, for a person."""
        return labelled([choice], labels)[0] if self.picks_class else choice

    def transcripts(self, decision_checks: DecisionChecks) -> list[bool]:
        """Where a row's rulings spell a text: whether each row's is the same on both sides."""
        return []


def as_text(decision: Any) -> str:
    if isinstance(decision, (set, frozenset)):
        return f"{{{', '.join(sorted(map(as_text, decision)))}}}"
    if isinstance(decision, dict):
        return as_text(set(map(as_text, decision.items())))
    if isinstance(decision, np.ndarray):
        return as_text(decision.tolist())
    if isinstance(decision, (list, tuple)):
        return f"[{', '.join(map(as_text, decision))}]"
    return str(decision)


def unpadded(row: np.ndarray, valid: np.ndarray) -> np.ndarray:
    for axis in range(row.ndim):
        others = tuple(other for other in range(row.ndim) if other != axis)
        row = row.compress(valid.any(axis=others), axis)
    return row


def labelled(indices: Any, labels: Sequence[str]) -> list[Any]:
    return [labels[index] if index < len(labels) else int(index) for index in indices]


def short_names() -> list[str]:
    return [module.name.replace("_", "-") for module in pkgutil.iter_modules(decisions.__path__)]


def restore(name: str, settings: dict[str, Any], source: str = "") -> Decision:
    """A decision from its stored form. Its attributes are set without calling `__init__`."""
    if source:
        names: Any = {"Decision": Decision, "__name__": __name__}
        exec(compile(source, f"<decision {name}>", "exec"), names)
        settings = names["__attributes__"]
    else:
        names = vars(importlib.import_module(f"{decisions.__name__}.{name.replace('-', '_')}"))
        name = f"{name.title().replace('-', '')}Decision"
    decision = object.__new__(names[name])
    vars(decision).update(settings)
    return decision
