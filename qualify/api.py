"""What a test gets from the `export` fixture. `Export` and `Comparison` are public."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from qualify.cases.case import Case
from qualify.diagnosis.mismatch import Mismatch
from qualify.errors import Unjudged
from qualify.trial.agreement import require_agreement
from qualify.trial.predictions import predictions
from qualify.trial.trial import Outcome, Run, Trial


class Comparison:
    """One batch, run through PyTorch and through the ONNX file."""

    def __init__(self, trial: Trial, outcome: Outcome) -> None:
        self._trial, self._outcome = trial, outcome

    @cached_property
    def _run(self) -> Run:
        return self._outcome.run or self._trial.run(self._outcome.case)

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        return self._run.batch.inputs

    @property
    def expected(self) -> dict[str, np.ndarray]:
        """PyTorch's outputs. Only positions in `valid` mean anything."""
        return self._run.expectation.outputs

    @property
    def actual(self) -> dict[str, np.ndarray]:
        """The file's outputs."""
        return self._run.actual

    @property
    def valid(self) -> dict[str, np.ndarray]:
        """For each output, True at the positions that are not padding."""
        masks = self._run.expectation.valid
        return {name: np.broadcast_to(masks[name], a.shape) for name, a in self.expected.items()}

    @property
    def error(self) -> float:
        """The largest absolute error at a valid position."""
        broken = self._outcome.measurement.fault not in ("", "value")
        return float("inf") if broken else self._outcome.measurement.error

    def assert_parity(self) -> None:
        """Every output is finite and within the tolerance, at every valid position."""
        if self._outcome.measurement.fault:
            raise Mismatch(self._trial, self._outcome)

    def assert_agreement(self) -> None:
        """The decisions are PyTorch's, apart from ties."""
        self._assert_usable()
        require_agreement(self._trial, self._outcome.measurement.agreement)

    def _assert_usable(self) -> None:
        if self._outcome.measurement.fault != "value":
            self.assert_parity()


class Export:
    """One entry of models.toml, exported."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial

    def __repr__(self) -> str:
        return f"<Export {self.name}>"

    @property
    def name(self) -> str:
        return self._trial.spec.name

    @property
    def path(self) -> Path:
        """The ONNX file. Read it; do not change it."""
        return self._trial.path

    def compare(self, inputs: Case | Sequence[Any]) -> Comparison:
        """Run a `Case`, or a list of raw inputs as one batch. A crash fails the test."""
        case = inputs if isinstance(inputs, Case) else Case(inputs=_listed(inputs))
        outcome = self._trial.outcome(case, self._trial.group_of(case))
        if outcome.measurement.fault == "crash":
            self._require_room_for(len(case.inputs))
            raise Mismatch(self._trial, outcome)
        return Comparison(self._trial, outcome)

    def _require_room_for(self, rows: int) -> None:
        most = self._trial.reference.facts.axes["batch"][1]
        if rows > most:
            key = self._trial.spec.where("axes.batch")
            advice = "The file need not run that. Compare fewer rows at a time, or widen the range."
            raise Unjudged(f"The test gives {rows} rows, but {key} ends at {most}", [advice])

    def predict(self, inputs: Sequence[Any]) -> list[Any]:
        """The file's decision for each raw input."""
        rows, facts = _listed(inputs), self._trial.reference.facts
        most = facts.axes["batch"][1]
        decisions = []
        for chunk in (rows[at : at + most] for at in range(0, len(rows), most)):
            result = self.compare(chunk)
            result._assert_usable()
            decided = predictions(
                facts, self._trial.rules, result.actual, result._run.expectation.valid
            )
            decisions += decided[: len(chunk)]
        return decisions


def _listed(inputs: Any) -> list[Any]:
    single = isinstance(inputs, str | Path | dict) or getattr(inputs, "ndim", None) == 1
    return [inputs] if single else list(inputs)
