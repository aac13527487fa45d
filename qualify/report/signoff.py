"""signoff.json: a view of the evidence and its verdict."""

import json
from dataclasses import asdict, replace
from datetime import UTC, datetime
from itertools import zip_longest

from pydantic_core import to_json

from qualify import evidence as records
from qualify.cases.space import TOKEN_BUDGET
from qualify.evidence import (
    Caveat,
    Criteria,
    Evidence,
    FileUnderTest,
    ShownRow,
    TargetCheck,
    TestOutcome,
)
from qualify.graph.outline import Footprint
from qualify.portable.files import FORMAT
from qualify.portable.judge.agreement import Agreement
from qualify.portable.judge.result import Result
from qualify.portable.judge.rule import Rule
from qualify.portable.judge.steps import STRETCHES
from qualify.portable.judge.verdict import Verdict
from qualify.portable.replay.plan import SavedCase
from qualify.portable.runners.onnxruntime import CPU
from qualify.regimes.partition import Regimes
from qualify.report.git import commit_of
from qualify.report.inputs import about_inputs, error_spread
from qualify.report.ledger import Ledger
from qualify.report.precisions import against_int8
from qualify.report.scope import basis, caveats_of_the_run
from qualify.report.stored import Signoff, StoredRun, StoredTest

# Records that are stored as they are.
_KEYS: dict[str, type[records.Record]] = {
    "checkpoint": records.Source,
    "samples": records.SampleCount,
    "labels_read": records.LabelsRead,
    "baseline": records.AgainstBaseline,
    "fp16": records.Headroom,
    "texts": records.Texts,
    "engine_build": records.EngineBuild,
    "footprint": Footprint,
    "multiply_adds": records.WorkShares,
}


def build(ledger: Ledger, verdict: Verdict) -> Signoff:
    """The whole sign-off but for `files`, which is known once the bundle is written."""
    entry, evidence = ledger.entry, ledger.evidence
    results = [result for result in evidence.results if result.judged]
    caveats = sorted(
        dict.fromkeys([*evidence.all(Caveat), *caveats_of_the_run(entry, evidence)]),
        key=lambda caveat: (not caveat.urgent, caveat.standing),
    )
    shapes = {tuple(result.shape.values()): result.shape for result in results}
    worst: dict[str, float] = {}
    for deviation in (d for result in results for d in result.deviations if d.output):
        worst[deviation.output] = max(worst.get(deviation.output, 0), deviation.error)
    checks = {"checks": [asdict(check) for check in evidence.all(TargetCheck)]}
    signoff: Signoff = {
        "format": FORMAT,
        "model": entry.name,
        "verdict": verdict.name,
        "reasons": verdict.reasons,
        "caveats": [caveat.text for caveat in caveats],
        "caveat_ids": [caveat.id for caveat in caveats],
        "standing": [caveat.text for caveat in caveats if caveat.standing],
        "urgent": [caveat.text for caveat in caveats if caveat.urgent],
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "files": {},
        "task": entry.task,
        "entry": json.loads(to_json(entry.keys_written, inf_nan_mode="strings")),
        "git": commit_of(entry.file.parent, ledger.folder.parent),
        "engine": entry.engine,
        "depth": ledger.depth,
        "seed": ledger.seed,
        "results_reused": bool(evidence.last(records.Reused)),
        "token_budget": TOKEN_BUDGET,
        "target": entry.profile.model_dump(exclude={"extends"}) | checks if entry.profile else None,
        "worst_error": max(worst.values(), default=None),
        "worst_errors": worst,
        "worst_share_of_limit": max((result.worst.ratio for result in results), default=None),
        "basis": basis(entry, evidence),
        "shapes": [shapes[key] for key in sorted(shapes)],
        "unjudged": [result.shape for result in evidence.results if not result.judged],
        "runs": [_run(result) for result in results],
        "tests": [_test(test) for test in evidence.tests if test.started],
    }
    signoff |= _details(evidence)  # type: ignore[typeddict-item]
    if results:
        signoff["inputs"] = about_inputs(evidence)
        signoff["error_spread"] = error_spread(results)
    if entry.fleet:
        signoff["modules"] = [module.name for module in entry.fleet]
    if entry.family:
        signoff["family"] = entry.family
    if advice := against_int8(signoff):
        signoff["advice"] = advice
    return signoff


def _details(evidence: Evidence) -> dict[str, object]:
    """The keys that are absent when the run did not get that far."""
    found: dict[str, object] = {
        key: asdict(record) for key, kind in _KEYS.items() if (record := evidence.last(kind))
    }
    file = evidence.last(FileUnderTest)
    on_samples_only = bool(file and file.policy.trusts_samples_only)
    if figures := evidence.last(records.Figures):
        found["metrics"] = list(map(asdict, figures.metrics))
        for figure in (figure for figure in figures.metrics if figure.name == "accuracy"):
            found["accuracy"] = {
                key: getattr(figure, key) for key in ("pytorch", "onnx", "labelled", "rows")
            }
    if untrained := evidence.last(records.Untrained):
        found["untrained"] = untrained.weights
    if regimes := evidence.last(Regimes):
        found["regimes"] = _coverage(regimes, evidence)
    if file:
        stamps = {"opset": file.opset, "ir_version": file.ir_version}
        found |= {"export": asdict(file.origin) | stamps, "precision": file.policy.precision}
        found |= {"provider": CPU, "versions": file.versions, "machine": file.machine}
    if criteria := evidence.last(Criteria):
        plan = asdict(replace(criteria.plan, cases=evidence.all(SavedCase)))
        found |= {
            "axes": criteria.axes,
            "tolerances": _tolerances(criteria.plan.rules),
            "replay": plan,
        }
        if criteria.without_qdq:
            found["graph_tolerances"] = _tolerances(criteria.without_qdq)
        found["trtexec"] = criteria.plan.trtexec(criteria.plan.tensorrt)
    total = Agreement.over(r.agreement for r in evidence.results if r.sample or not on_samples_only)
    found["agreement"] = asdict(total) | {"rate": total.rate, "summary": str(total)}
    if by_step := _by_step(evidence.results):
        found["by_step"] = by_step
    found["sample_agreement"] = str(
        Agreement.over(r.agreement for r in evidence.results if r.sample)
    )
    found["exhibits"] = _shown_rows(evidence, total)
    if file and on_samples_only and total.total and (samples := evidence.last(records.SampleCount)):
        found["int8"] = {
            "rate": total.rate,
            "interval": total.interval(samples.used),
            "samples": samples.used,
            "least_rate": file.policy.agreement,
            "least_samples": file.policy.min_samples,
        }
    return found


def _by_step(results: list[Result]) -> list[list[float]]:
    """For each stretch of a loop: its first call, from 1, and its worst share of the limit."""
    each = [d.by_stretch for result in results for d in (*result.deviations, *result.without_qdq)]
    worst = map(max, zip_longest(*each, fillvalue=0.0))
    return [[int(start) + 1, ratio] for start, ratio in zip(STRETCHES, worst)]


def _tolerances(rules: dict[str, Rule]) -> dict[str, dict[str, object]]:
    return {
        name: {"decision": rule.decision, "typical": rule.sizes.typical, **asdict(rule.limit)}
        for name, rule in rules.items()
    }


def _shown_rows(evidence: Evidence, total: Agreement) -> list[dict[str, object]]:
    """The rows that the listed calls are about, and a few on which the sides are drawn."""
    rows = {(call.case, call.index[0]) for call in (*total.closest, *total.flipped)}
    found = sorted(evidence.all(ShownRow), key=lambda item: -item.difference)
    found.sort(key=lambda item: item.text.startswith("generated"))
    drawn = [item for item in found if item.sides][: records.MOST_DRAWN]
    listed = (replace(e, sides=[]) for e in found if e not in drawn and (e.case, e.row) in rows)
    return list(map(asdict, [*drawn, *listed]))


def _coverage(found: Regimes, evidence: Evidence) -> dict[str, object]:
    """The paths through the model, each with whether it was run."""
    judged = [result.shape for result in evidence.results if result.judged]
    regimes = [asdict(regime) | {"run": regime.cheapest in judged} for regime in found.regimes]
    share = sum(regime["shapes"] for regime in regimes if regime["run"]) / (found.shapes or 1)
    return asdict(found) | {"regimes": regimes, "share_run": share}


def _run(result: Result) -> StoredRun:
    worst = result.worst
    return {
        "group": result.group,
        "shape": result.shape,
        "fault": worst.fault,
        "error": result.error,
        "ratio": worst.ratio,
        "limit": worst.limit,
        "of_row": worst.of_row,
    }


def _test(test: TestOutcome) -> StoredTest:
    if test.outcome == "not-applicable":
        return {"id": test.id, "outcome": "passed", "message": "", "not_applicable": test.message}
    outcome = "repeat" if test.outcome == "failure" and test.told_before else test.outcome
    return {"id": test.id, "outcome": outcome, "message": test.message}
