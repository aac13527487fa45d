"""Explains a failed case in one screen."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from qualify.cases.case import Case, case_id, serialise
from qualify.comparison.comparator import Comparator
from qualify.diagnosis.causes import Causes
from qualify.diagnosis.mismatch import title_of
from qualify.diagnosis.modules import locate
from qualify.diagnosis.other_exporter import about_other_exporter
from qualify.diagnosis.shrinking import Shrinker, Smallest
from qualify.errors import Unjudged, labelled
from qualify.portable.arrays import describe_shape
from qualify.portable.judge.result import Result

_HUGE_RATIO = 1e9  # From here on the limit was as good as zero, so a ratio says nothing.
_LONGEST_SOURCE = 400  # Letters of a case that is written out in a test.


@dataclass
class Diagnosis:
    """The screen for one failure, and the smallest case that shows it."""

    text: str
    smallest: Case
    files: dict[str, bytes]  # That case, saved.


def diagnose(comparator: Comparator, seen: Case, rerun: Callable[[str], str]) -> Diagnosis:
    """Explain the failing case `seen`. `rerun` gives the command that runs a saved case by name."""
    smallest = Shrinker(comparator).shrink(seen)
    case = smallest.case
    title = title_of(comparator.result(case), comparator.candidate.precision)
    facts = labelled(_facts(comparator, smallest, seen))

    name = f"{comparator.entry.name}-{case_id(case)[:8]}"
    description, arrays = serialise(case)
    files = {f"{name}.json": json.dumps(description, indent=1).encode()}
    if arrays:
        files[f"{name}.npz"] = arrays
    lines = [
        title,
        *(f"  {line}" for line in facts),
        f"  rerun    {rerun(name)}",
        "",
        "To keep it as a regression test, paste this into tests/regressions/:",
        "",
        _regression_test(comparator.entry.name, name, case),
    ]
    return Diagnosis("\n".join(lines), case, files)


def _facts(comparator: Comparator, smallest: Smallest, seen: Case) -> list[tuple[str, str]]:
    """The screen's headings, each with its text."""
    first = comparator.result(seen)
    outcome = comparator.outcome(smallest.case)
    result, case_run = outcome.result, outcome.worst
    facts = [("shape", "; ".join(smallest.boundary) + _rows(smallest.case))]
    if result.worst.fault == "crash":
        facts.append(("crash", result.worst.summary))
    else:
        facts.append(("value", _value(result)))
        facts.append(("limit", _limit(result)))
        facts.append(("decision", _decision(case_run.result, first)))

    has_values = result.worst.fault not in ("crash", "shape")
    causes = Causes(comparator, smallest, case_run)
    rounding = causes.of_precision(seen)
    location = None
    if has_values and not rounding:
        location = locate(comparator.reference, case_run)
        if not location and seen is not smallest.case and first.worst.fault == "value":
            # Shrinking stops at the edge of the limit, where the fault is hardest to see.
            location = locate(comparator.reference, comparator.outcome(seen).worst)
    facts.append(("where", str(location or result.place)))
    if smallest.needs_content and comparator.candidate.stale_tokens() == []:
        facts.append(("checked", "the token table is right"))
    facts.append(("cause", rounding or causes.likely(location)))
    if not rounding:
        facts.append(("exporter", _other_exporter(comparator, [smallest.case, seen])))
    if smallest.needs_shape or not has_values:
        facts += [("tracer", text) for text in comparator.candidate.artifact.origin.warnings[:2]]
    if first.shape != result.shape:
        facts.append(("seen at", f"{describe_shape(first.shape)}: {first.worst.summary}"))
    return facts


def _value(result: Result) -> str:
    """The worst value, and how many times its limit the error is."""
    worst = result.worst
    if worst.fault == "decision":
        return "within its limit"
    if not 1 < worst.ratio < _HUGE_RATIO:
        return worst.summary
    digits = 1 if worst.ratio < 10 else 0
    return f"{worst.summary} ({worst.ratio:,.{digits}f}x)"


def _limit(result: Result) -> str:
    why = result.worst.why
    return f"{why}, with the Q/DQ pairs taken out" if why and result.graph_is_wrong else why


def _other_exporter(comparator: Comparator, failed: list[Case]) -> str:
    try:
        return about_other_exporter(comparator, failed)
    except Unjudged as trouble:  # The rest of the diagnosis holds without it.
        return f"the other one could not be tried: {trouble.title}"


def _rows(case: Case) -> str:
    return "".join(f". Rows have {axis} {list(sizes)[:8]}" for axis, sizes in case.rows.items())


def _decision(smallest: Result, first: Result) -> str:
    for result, where in ((smallest, ""), (first, " where first seen")):
        if flipped := result.agreement.flipped:
            return f"changed{where}: {flipped[0]}"
    return "unchanged" if smallest.agreement.total else ""


def _regression_test(model: str, name: str, case: Case) -> str:
    """The source of a test that runs this case, for the user to paste."""
    head = ["import pytest", "from qualify import Case"]
    source = repr(Case(**serialise(case)[0]["case"]))
    if len(case.inputs) or len(source) > _LONGEST_SOURCE:  # A log must not hold a sample's content.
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
