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
from qualify.diagnosis.shrinking import Shrinker
from qualify.errors import Unjudged, labelled
from qualify.portable.arrays import describe_shape
from qualify.portable.judge.result import Result


@dataclass
class Diagnosis:
    text: str
    smallest: Case
    files: dict[str, bytes]  # That case, saved.


def diagnose(comparator: Comparator, seen: Case, rerun: Callable[[str], str]) -> Diagnosis:
    smallest = Shrinker(comparator).shrink(seen)
    case, first, outcome = smallest.case, comparator.result(seen), comparator.outcome(smallest.case)
    result, case_run, worst = outcome.result, outcome.worst, outcome.result.worst
    lines = [("shape", "; ".join(smallest.boundary) + _rows(case))]
    if worst.fault == "crash":
        lines.append(("crash", worst.summary))
    else:
        digits = 1 if worst.ratio < 10 else 0
        times = f" ({worst.ratio:,.{digits}f}x)" if 1 < worst.ratio < 1e9 else ""
        run = ", with the Q/DQ pairs taken out" * result.graph_is_wrong
        value = "within its limit" if worst.fault == "decision" else worst.summary + times
        lines += [("value", value), ("limit", worst.why and worst.why + run)]
        lines.append(("decision", _decision(case_run.result, first)))
    ran, causes = worst.fault not in ("crash", "shape"), Causes(comparator, smallest, case_run)
    cause = causes.of_precision(seen)
    location = locate(comparator.reference, case_run) if ran and not cause else None
    lines.append(("where", str(location or result.place)))
    if smallest.needs_content and comparator.candidate.stale_tokens() == []:
        lines.append(("checked", "the token table is right"))
    lines.append(("cause", cause or causes.likely(location)))
    if not cause:
        lines.append(("exporter", _other_exporter(comparator, [case, seen])))
    if smallest.needs_shape or not ran:
        lines += [("tracer", text) for text in comparator.candidate.artifact.origin.warnings[:2]]
    if first.shape != result.shape:
        lines.append(("seen at", f"{describe_shape(first.shape)}: {first.worst.summary}"))

    name, (data, arrays) = f"{comparator.entry.name}-{case_id(case)[:8]}", serialise(case)
    files = {f"{name}.json": json.dumps(data, indent=1).encode(), f"{name}.npz": arrays}
    text = [
        title_of(result, comparator.candidate.precision),
        *(f"  {line}" for line in labelled(lines)),
    ]
    text.append(f"  rerun    {rerun(name)}")
    text += ["", "To keep it as a regression test, paste this into tests/regressions/:", ""]
    text.append(_regression_test(comparator.entry.name, name, case))
    return Diagnosis("\n".join(text), case, {key: blob for key, blob in files.items() if blob})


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
    head = ["import pytest", "from qualify import Case"]
    source = repr(Case(**serialise(case)[0]["case"]))
    if len(case.inputs) or len(source) > 400:  # A log must not hold a sample's content.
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
