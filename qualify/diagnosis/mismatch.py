"""A failed comparison, and its one-screen explanation."""

import re
import textwrap

from qualify.cases.case import Case, case_id
from qualify.cases.storage import serialise
from qualify.device.decisions import describe_call
from qualify.device.rules import describe_shape
from qualify.diagnosis.causes import Causes
from qualify.diagnosis.modules import locate
from qualify.diagnosis.shrinking import Shrinker
from qualify.errors import Failure, brief
from qualify.trial.agreement import MISMATCH
from qualify.trial.headroom import first_harm, peaks
from qualify.trial.trial import Outcome, Run, Trial

_WIDTH = 100


def _title(outcome: Outcome) -> str:
    verb = "crashes" if outcome.measurement.fault == "crash" else "differs from PyTorch"
    return f"The file {verb} at {describe_shape(outcome.shape)}"


class Mismatch(Failure):
    def __init__(self, trial: Trial, outcome: Outcome) -> None:
        crashed = outcome.measurement.fault == "crash"
        cause = "crash" if crashed else MISMATCH
        super().__init__(_title(outcome), [outcome.measurement.worst.summary], cause=cause)
        self._trial, self._outcome = trial, outcome

    def explain(self) -> str:
        self._trial.progress("a case failed; looking for the smallest one and its cause")
        try:
            return _explain(self._trial, self._outcome)
        except Exception as error:  # The failure stands, whatever becomes of its diagnosis.
            return f"{self}\n  (it could not be diagnosed: {brief(error)})"


def _explain(trial: Trial, first: Outcome) -> str:
    smallest = Shrinker(trial).shrink(first)
    outcome = smallest.outcome
    case, worst = outcome.case, outcome.measurement.worst
    run = outcome.run or trial.run(case)
    lines = [("shape", "; ".join(smallest.boundary) + _rows(case))]
    if worst.fault == "crash":
        lines.append(("crash", worst.summary))
    else:
        times = f" ({worst.ratio:,.{1 if worst.ratio < 10 else 0}f}x)" if worst.ratio else ""
        lines.append(("value", worst.summary + times))
        lines.append(("decision", _decision(run, first)))
    ran = worst.fault in ("value", "non-finite")
    cause = (
        first_harm(peaks(trial, [first.case, case]))
        if ran and trial.graph.precision == "fp16"
        else ""
    )
    location = locate(trial, run) if ran and not cause else None
    lines.append(("where", str(location or "")))
    lines.append(("cause", cause or Causes(trial, smallest, run, location).likely()))
    if smallest.needs_shape or not ran:
        lines += [("tracer", text) for text in trial.artifact.origin.get("warnings", [])[:2]]
    if first.shape != outcome.shape:
        lines.append(
            ("seen at", f"{describe_shape(first.shape)}: {first.measurement.worst.summary}")
        )

    name = f"{trial.spec.name}-{case_id(case)[:8]}"
    data, arrays = serialise(case)
    trial.context.send("failed_case", {"name": name, "data": data}, arrays)
    trial.bundled.offer(case_id(case), "failures", run.batch, run.expectation)
    text = [_title(outcome)]
    for heading, body in lines:
        first_line = f"  {heading:<9}"
        text += textwrap.wrap(
            body,
            _WIDTH,
            initial_indent=first_line,
            subsequent_indent=" " * len(first_line),
            break_long_words=False,
            break_on_hyphens=False,
        )
    text.append(f"  rerun    {trial.context.rerun(name)}")
    text += ["", "To keep it as a regression test, paste this into tests/regressions/:", ""]
    return "\n".join([*text, _regression_test(trial.spec.name, name, case, bool(arrays))])


def _rows(case: Case) -> str:
    return "".join(f". Rows have {axis} {list(sizes)[:8]}" for axis, sizes in case.rows.items())


def _decision(run: Run, first: Outcome) -> str:
    for agreement, where in (
        (run.measurement.agreement, ""),
        (first.measurement.agreement, " where first seen"),
    ):
        if agreement.flipped:
            return f"changed{where}: {describe_call(agreement.flipped[0])}"
    return "unchanged" if run.measurement.agreement.total else ""


def _regression_test(model: str, name: str, case: Case, has_arrays: bool) -> str:
    head = ["import pytest", "from qualify import Case"]
    source = repr(Case(**serialise(case)[0]["case"]))
    if has_arrays or len(source) > 400:
        head.insert(0, "from pathlib import Path")
        head.append(f"# Copy {name}.* from reports/_failures to this folder.")
        source = f'Case.load(Path(__file__).with_name("{name}.json"))'
    return "\n".join(
        [
            *head,
            "",
            f'@pytest.mark.model("{model}")',
            f"def test_{re.sub(r'[^a-z0-9]', '_', name.lower())}(export):",
            f"    case = {source}",
            "    export.compare(case).assert_parity()",
        ]
    )
