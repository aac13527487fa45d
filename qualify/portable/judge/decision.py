"""`Decision`, the public base class that says what a model's output means to its user.

Nobody acts on logits. They act on a class, a transcript or a direction, and a file whose values
are all close to PyTorch's may still change that. So each output has a decision, and the file must
make PyTorch's. The exception is a *near tie*, where PyTorch itself was within rounding of deciding
otherwise. The built-in decisions are in the package `decisions`, one in each file.
"""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any, NamedTuple, Sequence

import numpy as np

from ..arrays import Arrays
from . import decisions


class Pair(NamedTuple):
    """One output from PyTorch and from the file, in one shape of two or more axes."""

    wanted: np.ndarray  # PyTorch's values. Padding holds zeros.
    got: np.ndarray  # The file's values. Padding holds zeros.
    valid: np.ndarray  # False on padding.
    limit: np.ndarray  # For each element: how far apart two values may be and count as the same.
    least_cosine: float  # The same for the directions of two vectors.


class DecisionChecks(NamedTuple):
    """Decisions as both sides made them, in parallel arrays with one entry for each decision."""

    place: np.ndarray  # The decision's index in the output. The row comes first.
    expected: np.ndarray  # PyTorch's choice.
    actual: np.ndarray  # The file's choice.
    margin: np.ndarray  # How far PyTorch was from deciding otherwise, or infinity if unknown.
    differs: np.ndarray
    tied: np.ndarray  # Whether rounding would explain a difference.
    # PyTorch's class and the file's, in two columns, for the tally by class. -1 is not counted.
    classes: np.ndarray | None = None


class Decision:
    """What one output of a model means to its user. Subclass it and define `decide`.

        class Peaks(Decision):
            def decide(self, row):
                return np.flatnonzero(row > 0.5)

    Pass an instance to `Output`. The two sides agree on a row when what `decide` returns for them
    prints alike. The class is copied into the bundle for the replay, so it must keep to Python 3.8,
    numpy and the standard library, and its attributes must be plain literals.

    The other methods and attributes have defaults, which the built-in decisions override.
    """

    picks_class = False  # Whether each choice is an index into the task's labels.
    spells_text = False  # Whether a row's choices together make a transcript.
    by_vector = False  # Whether each vector along the last axis is decided alone.
    least_class_agreement = 0.0  # The share of each class's decisions that must agree.
    least_scale = 0.0  # Errors are never measured against a smaller size than this.
    shares_a_unit = False  # Whether it reads a vector's elements against each other.
    decides = True  # False if only the output's values count.
    needs_decision_checks = False  # Whether a case without a decision compares nothing at all.
    index_outputs: Sequence[str] = ()  # Other outputs, which only say where this one's values go.

    @staticmethod
    def named(name: str, **settings: Any) -> Decision:
        """Make a built-in decision, as in `Decision.named("threshold", level=0.5)`.

        Args:
            name: Its short name, such as "argmax", "ctc" or "top-terms".
            **settings: Values for its attributes. docs/custom-tasks.md lists them.

        Returns:
            The decision, to pass to `Output`.

        Raises:
            ModuleNotFoundError: No built-in decision has that name.
            TypeError: The decision has no such setting.
        """
        decision = restore(name, settings)
        for key in settings:
            if not hasattr(type(decision), key):
                raise TypeError(f"the decision {name!r} has no setting {key!r}")
        return decision

    def decide(self, row: np.ndarray) -> Any:
        """Say what one row of the output means. A subclass must define this.

        Args:
            row: The output for one item of the batch, without its padding.

        Returns:
            Any value that prints alike for two rows that mean the same.
        """
        raise NotImplementedError(f"{type(self).__name__} must define decide()")

    def misfit(self, outputs: np.ndarray) -> str:
        """Check that this decision suits an output at all.

        Args:
            outputs: PyTorch's output for a batch.

        Returns:
            Why the decision cannot be read from it, or "" if it can.
        """
        return ""

    def predict(self, row: np.ndarray, labels: Sequence[str]) -> Any:
        """Give one row's decision as `export.predict` returns it.

        Args:
            row: The output for one item of the batch, without its padding.
            labels: The names of the task's classes, which may be empty.

        Returns:
            The decision in the words of `labels`. By default, what `decide` returns.
        """
        return self.decide(row)

    def dense_values(self, name: str, sides: Sequence[Arrays]) -> list[np.ndarray]:
        """Put an output into a layout that can be compared element by element.

        Args:
            name: The output's name.
            sides: All the outputs of each side, such as PyTorch's and the file's.

        Returns:
            One array for each side. By default, the output as it is.
        """
        return [side[name] for side in sides]

    def decision_checks(self, pair: Pair) -> DecisionChecks:
        """Make the decisions of both sides on one batch.

        Args:
            pair: The output from PyTorch and from the file, with its class axis last.

        Returns:
            By default, one check for each row that is not all padding. It is a tie if every
            element of the two rows is within half of its limit.
        """
        rows = np.flatnonzero(pair.valid.reshape(len(pair.valid), -1).any(axis=-1))

        def choices(values: np.ndarray) -> np.ndarray:
            texts = [as_text(self.decide(unpadded(values[row], pair.valid[row]))) for row in rows]
            return np.array(texts, str)

        expected = choices(pair.wanted)
        actual = choices(pair.got)
        is_close = (np.abs(pair.got - pair.wanted) <= pair.limit / 2).reshape(len(pair.got), -1)
        return DecisionChecks(
            place=rows[:, None],
            expected=expected,
            actual=actual,
            margin=np.full(len(rows), np.inf),
            differs=expected != actual,
            tied=is_close[rows].all(1),
        )

    def worded(self, choice: Any, labels: Sequence[str]) -> Any:
        """Put one side's choice into words for a report.

        Args:
            choice: One entry of `expected` or `actual`, from `decision_checks`.
            labels: The names of the task's classes, which may be empty.

        Returns:
            The class's name if the decision picks a class, and otherwise the choice as it is.
        """
        return labelled([choice], labels)[0] if self.picks_class else choice

    def transcripts(self, decision_checks: DecisionChecks) -> list[bool]:
        """Compare whole texts, for a decision whose choices along a row spell one.

        Args:
            decision_checks: What `decision_checks` returned for a batch.

        Returns:
            For each row, whether both sides spell the same text. By default, an empty list.
        """
        return []


def as_text(decision: Any) -> str:
    """Return a decision as text that is never abridged, and ignores the order of sets and dicts."""
    if isinstance(decision, (set, frozenset)):
        members = ", ".join(sorted(map(as_text, decision)))
        return f"{{{members}}}"
    if isinstance(decision, dict):
        return as_text(set(map(as_text, decision.items())))
    if isinstance(decision, np.ndarray):
        return as_text(decision.tolist())
    if isinstance(decision, (list, tuple)):
        return f"[{', '.join(map(as_text, decision))}]"
    return str(decision)


def unpadded(row: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Return the row without those slices, along any axis, in which nothing is `valid`."""
    for axis in range(row.ndim):
        other_axes = tuple(other for other in range(row.ndim) if other != axis)
        row = row.compress(valid.any(axis=other_axes), axis)
    return row


def labelled(indices: Any, labels: Sequence[str]) -> list[Any]:
    """Return the label of each class index, or the index itself where there is no label."""
    return [labels[index] if index < len(labels) else int(index) for index in indices]


def short_names() -> list[str]:
    """Return the names of the built-in decisions, such as "argmax" and "top-terms"."""
    return [module.name.replace("_", "-") for module in pkgutil.iter_modules(decisions.__path__)]


def restore(name: str, settings: dict[str, Any], source: str = "") -> Decision:
    """Return a decision from what a sign-off stores of it, without calling its `__init__`.

    A built-in one is found by its short name: "top-terms" is `TopTermsDecision` in
    decisions/top_terms.py, and `settings` are its attributes. For a user's own, `source` is code
    that defines the class `name`, and its attributes as the dict `__attributes__`.
    """
    if source:
        namespace: Any = {"Decision": Decision, "__name__": __name__}
        exec(compile(source, f"<decision {name}>", "exec"), namespace)
        settings = namespace["__attributes__"]
        class_name = name
    else:
        module = importlib.import_module(f"{decisions.__name__}.{name.replace('-', '_')}")
        namespace = vars(module)
        class_name = f"{name.title().replace('-', '')}Decision"
    decision = object.__new__(namespace[class_name])
    vars(decision).update(settings)
    return decision
