"""signoff.json: a view of the evidence and its verdict."""

import json
from dataclasses import asdict, replace
from datetime import UTC, datetime
from itertools import zip_longest

from pydantic_core import to_json

from qualify import evidence as records
from qualify.cases.space import TOKEN_BUDGET
from qualify.config.entry import Entry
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
from qualify.portable.arrays import describe_shape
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
from qualify.report.ledger import Ledger
from qualify.report.precisions import against_int8
from qualify.report.stored import Signoff, StoredRun, StoredTest

_MOST_DRAWN = 4
# Records that are stored as they are.
_KEYS: dict[str, type[records.Record]] = {
    "checkpoint": records.Source,
    "samples": records.SampleCount,
    "accuracy": records.Accuracy,
    "baseline": records.AgainstBaseline,
    "fp16": records.Headroom,
    "texts": records.Texts,
    "engine_build": records.EngineBuild,
    "footprint": Footprint,
    "multiply_adds": records.WorkShares,
}


def build(ledger: Ledger, verdict: Verdict) -> Signoff:
    """Everything but `files`, which is known once the bundle is written."""
    entry, evidence = ledger.entry, ledger.evidence
    results = [result for result in evidence.results if result.judged]
    caveats = sorted(dict.fromkeys(evidence.all(Caveat)), key=lambda c: (not c.urgent, c.standing))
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
        "caveats": [*(caveat.text for caveat in caveats), *_standing_caveats(entry, evidence)],
        "urgent": [caveat.text for caveat in caveats if caveat.urgent],
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "files": {},
        "task": entry.task,
        "entry": json.loads(to_json(entry.keys_written, inf_nan_mode="strings")),
        "git": commit_of(entry.file.parent, ledger.folder.parent),
        "engine": entry.engine,
        "depth": ledger.depth,
        "seed": ledger.seed,
        "token_budget": TOKEN_BUDGET,
        "target": entry.profile.model_dump(exclude={"extends"}) | checks if entry.profile else None,
        "worst_error": max(worst.values(), default=None),
        "worst_errors": worst,
        "worst_share_of_limit": max((result.worst.ratio for result in results), default=None),
        "basis": _basis(entry, evidence),
        "shapes": [shapes[key] for key in sorted(shapes)],
        "unjudged": [result.shape for result in evidence.results if not result.judged],
        "runs": [_run(result) for result in results],
        "tests": [_test(test) for test in evidence.tests if test.started],
    }
    signoff |= _details(evidence)  # type: ignore[typeddict-item]
    if entry.family:
        signoff["family"] = entry.family
    if advice := against_int8(signoff):
        signoff["advice"] = advice
    return signoff


def _details(evidence: Evidence) -> dict[str, object]:
    """What is absent when the run did not get that far."""
    found: dict[str, object] = {
        key: asdict(record) for key, kind in _KEYS.items() if (record := evidence.last(kind))
    }
    file, quantised = evidence.last(FileUnderTest), False
    if untrained := evidence.last(records.Untrained):
        found["untrained"] = untrained.weights
    if regimes := evidence.last(Regimes):
        found["regimes"] = _coverage(regimes, evidence)
    if file:
        stamps, quantised = (
            {"opset": file.opset, "ir_version": file.ir_version},
            file.policy.quantised,
        )
        found |= {"export": asdict(file.origin) | stamps, "precision": file.policy.precision}
        found |= {"provider": CPU, "versions": file.versions, "machine": file.machine}
    if criteria := evidence.last(Criteria):
        plan = asdict(replace(criteria.plan, cases=evidence.all(SavedCase)))
        found |= {
            "axes": criteria.axes,
            "tolerances": _tolerances(criteria.plan.rules),
            "replay": plan,
        }
        found |= {"graph_tolerances": _tolerances(criteria.unrounded)} if criteria.unrounded else {}
        found["trtexec"] = criteria.plan.trtexec(criteria.plan.tensorrt)
    total = Agreement.over(r.agreement for r in evidence.results if r.sample or not quantised)
    found["agreement"] = asdict(total) | {"rate": total.rate, "summary": str(total)}
    if by_step := _by_step(evidence.results):
        found["by_step"] = by_step
    found["sample_agreement"] = str(
        Agreement.over(r.agreement for r in evidence.results if r.sample)
    )
    found["exhibits"] = _shown_rows(evidence, total)
    if file and quantised and total.total and (samples := evidence.last(records.SampleCount)):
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
    each = [d.by_stretch for result in results for d in (*result.deviations, *result.unrounded)]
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
    found = sorted(evidence.all(ShownRow), key=lambda item: item.text.startswith("generated"))
    drawn = [item for item in found if item.sides][:_MOST_DRAWN]
    listed = (replace(e, sides=[]) for e in found if e not in drawn and (e.case, e.row) in rows)
    return list(map(asdict, [*drawn, *listed]))


def _coverage(found: Regimes, evidence: Evidence) -> dict[str, object]:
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
    }


def _test(test: TestOutcome) -> StoredTest:
    if test.outcome == "not-applicable":
        return {"id": test.id, "outcome": "passed", "message": "", "not_applicable": test.message}
    outcome = "repeat" if test.outcome == "failure" and test.told_before else test.outcome
    return {"id": test.id, "outcome": outcome, "message": test.message}


def _standing_caveats(entry: Entry, evidence: Evidence) -> list[str]:
    caveats = ["No `target` is set, so nothing was checked against a JetPack release."]
    if target := entry.profile:
        caveats = [f"{target.name}: {fact}." for fact in target.unconfirmed]
        if not target.replay:
            caveats.append(f"{target.name} gets static checks only: its Python cannot replay.")
    if (regimes := evidence.last(Regimes)) and evidence.results:
        judged = [result.shape for result in evidence.results if result.judged]
        if left := [regime.cheapest for regime in regimes.regimes if regime.cheapest not in judged]:
            first = f"the first starts at {describe_shape(left[0])}"
            caveats.append(
                f"{len(left)} of {len(regimes.regimes)} regimes were not judged: {first}."
            )
    file = evidence.last(FileUnderTest)
    if entry.provider == "tensorrt" and file and not file.policy.half:
        caveats.append(
            'This does not cover an engine built with --fp16. For that, set engine = "fp16".'
        )
    built, untried = evidence.last(records.EngineBuild), "Nothing has been run on hardware."
    if built and built.engine_bytes:
        untried = f"{built.builder} built an engine for {built.gpu}, but no engine was run."
    elif target and entry.provider == "tensorrt" and not built:
        untried += " No engine was built: that needs the extra [tensorrt]."
    return [*caveats, f"Run on this host's CPU only. {untried}"]


def _basis(entry: Entry, evidence: Evidence) -> dict[str, list[str]]:
    """How each kind of claim is known."""
    target, file, criteria = entry.profile, evidence.last(FileUnderTest), evidence.last(Criteria)
    basis: dict[str, list[str]] = {"measured": [], "simulated": [], "from_tables": []}
    if file and criteria and evidence.results:
        ran = "Outputs and decisions against eager FP32 PyTorch, at the listed shapes"
        basis["simulated" if file.policy.half else "measured"].append(
            f"{ran}, on {criteria.runner}."
        )
        if file.policy.half:
            basis["measured"].append("That the file loads and runs on onnxruntime's CPU provider.")
    if target and evidence.last(TargetCheck):
        basis["from_tables"].append(f"What {target.name} can load. Source: {target.source}.")
        basis["from_tables"].append(f"TensorRT's operators. Source: {target.parser.source}.")
    if target and entry.memory_gb:
        basis["simulated"].append("Memory, estimated from the graph, without TensorRT's workspace.")
    if (built := evidence.last(records.EngineBuild)) and built.engine_bytes:
        relative = "a relative of JetPack's TensorRT"
        basis["measured"].append(f"That {built.builder}, {relative}, builds it for {built.gpu}.")
    basis["not_checked"] = [
        "Building with the Jetson's own TensorRT, and results, latency and memory on a GPU. "
        "The replay does that.",
        "Shapes outside `axes`, and those inside it that are not listed. Shapes of one regime take "
        "the same path, which is no proof of equal values.",
        *(
            f"{describe_shape(case.shape).capitalize()}. The replay runs it."
            for case in evidence.all(SavedCase)
            if case.group == "device-only"
        ),
        "Whether the trained model is good at its job, or wrong in a way that both sides share.",
    ]
    if not target:
        basis["not_checked"].append("Whether any JetPack release can load the file.")
    elif not entry.memory_gb:
        basis["not_checked"].append("Whether the model fits the module's memory. Set `memory_gb`.")
    return basis
