"""The verdict, and the evidence for it as signoff.json holds it."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from qualify.cases.space import TOKEN_BUDGET
from qualify.device.compare import Deviation, Measurement
from qualify.device.decisions import Agreement
from qualify.device.files import FORMAT
from qualify.device.providers import trtexec_command
from qualify.report.ledger import Ledger, TestRecord


def _short(test: str) -> str:
    return test.rpartition("::")[2]


def verdict_of(ledger: Ledger, expected: list[str], gaps: list[str]) -> tuple[str, list[str]]:
    """Only a real pass of every expected test, on one set of files, qualifies."""

    def tests_that(outcome: str) -> list[str]:
        """Those that first gave a cause, or else all: the list is empty only if there are none."""
        found = {test: record for test, record in ledger.tests.items() if record.outcome == outcome}
        first = [test for test, record in found.items() if not record.told_before] or found
        return [f"{_short(test)}: {found[test].message.partition(chr(10))[0]}" for test in first]

    if failures := tests_that("failure"):
        return "rejected", failures
    reasons = [*gaps, *dict.fromkeys(ledger.problems), *tests_that("error")[:3]]
    if not tests_that("error"):
        reasons += [f"skipped {text}" for text in tests_that("skipped")[:3]]
    finished = {t for t, r in ledger.tests.items() if r.outcome != "unfinished" and r.torn_down}
    if unrun := [test for test in expected if test not in finished]:
        reasons.append(
            f"{len(unrun)} of {len(expected)} tests did not run, first {_short(unrun[0])}"
        )
    if not reasons and not (expected and ledger.hashes and ledger.runs and ledger.cases):
        reasons.append("the standard tests gave no evidence")
    return ("incomplete", reasons) if reasons else ("qualified", [])


def build(ledger: Ledger, verdict: str, reasons: list[str]) -> dict[str, Any]:
    """Everything but `files`, which is known once the bundle is written."""
    spec, evidence = ledger.spec, dict(ledger.evidence)
    caveats = list(ledger.caveats)
    if spec.target:
        caveats += [f"{spec.target.name}: {fact}." for fact in spec.target.unconfirmed]
        if not spec.target.replay:
            caveats.append(f"{spec.target.name} gets static checks only: its Python cannot replay.")
    else:
        caveats.append("No `target` is set, so nothing was checked against a JetPack release.")
    caveats.append(
        "Run on this host's CPU only. qualify's TensorRT and CUDA paths "
        "have not been run on hardware."
    )
    if plan := evidence.get("replay"):
        evidence["replay"] = plan | {"cases": list(ledger.cases.values())}
        evidence["trtexec"] = trtexec_command(plan, plan["tensorrt"])
    runs = [_summarised(run) for run in ledger.runs.values()]
    shapes = {tuple(run["shape"].values()): run["shape"] for run in runs}
    worst: dict[str, float] = {}
    for run in ledger.runs.values():
        for deviation in run["deviations"]:
            if name := deviation["output"]:
                worst[name] = max(worst.get(name, 0), deviation["error"])
    return {
        "format": FORMAT,
        "model": spec.name,
        "verdict": verdict,
        "reasons": reasons,
        "caveats": caveats,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "files": {},
        "task": spec.task,
        "depth": ledger.depth,
        "seed": ledger.seed,
        "token_budget": TOKEN_BUDGET,
        "target": spec.target and asdict(spec.target) | {"checks": ledger.target_checks},
        "worst_error": max(worst.values(), default=None),
        "worst_errors": worst,
        "worst_share_of_limit": max((run["ratio"] for run in runs), default=None),
        "agreement": _agreement(ledger),
        **evidence,
        "basis": _basis(ledger),
        "shapes": [shapes[key] for key in sorted(shapes)],
        "runs": runs,
        "tests": [
            {"id": test, "outcome": _stored_outcome(record), "message": record.message}
            for test, record in ledger.tests.items()
        ],
    }


def _stored_outcome(record: TestRecord) -> str:
    return "repeat" if record.outcome == "failure" and record.told_before else record.outcome


def _summarised(run: dict[str, Any]) -> dict[str, Any]:
    measurement = Measurement([Deviation(**deviation) for deviation in run["deviations"]])
    worst = measurement.worst
    figures = {"error": measurement.error, "ratio": worst.ratio, "limit": worst.limit}
    return {"group": run["group"], "shape": run["shape"], "fault": worst.fault, **figures}


def _agreement(ledger: Ledger) -> dict[str, Any]:
    total = Agreement()
    int8 = ledger.evidence.get("precision") == "int8"
    for run in ledger.runs.values():
        if run["group"] == "samples" or (not int8 and run["group"] != "diagnosis"):
            agreement = Agreement(**run["agreement"])
            for call in (*agreement.closest, *agreement.flipped):
                call["shape"] = run["shape"]
            total.add(agreement)
    return asdict(total) | {"rate": total.rate, "summary": str(total) if total.total else "-"}


def _basis(ledger: Ledger) -> dict[str, list[str]]:
    """How each kind of claim is known."""
    target, precision = ledger.spec.target, ledger.evidence.get("precision")
    ran = "Outputs and decisions against eager FP32 PyTorch, at the listed shapes"
    basis: dict[str, list[str]] = {"measured": [], "simulated": [], "from_tables": []}
    if ledger.runs and precision == "fp16":
        basis["measured"].append("That the file loads and runs on onnxruntime's CPU provider.")
        basis["simulated"].append(f"{ran}, with every FP16 tensor rounded and FP32 accumulation.")
    elif ledger.runs:
        basis["measured"].append(f"{ran}, on onnxruntime's CPU provider.")
    if target and ledger.target_checks:
        basis["from_tables"].append(f"What {target.name} can load. Source: {target.source}.")
        basis["from_tables"].append(f"TensorRT's operators. Source: {target.parser['source']}.")
    if target and ledger.spec.memory_gb:
        basis["simulated"].append("Memory, estimated from the graph, without TensorRT's workspace.")
    basis["not_checked"] = [
        "Building a TensorRT engine, and results, latency and memory on a GPU. "
        "The replay does that.",
        "Shapes outside `axes`, and those inside it that are not listed.",
        "Whether the trained model is good at its job, or wrong in a way that both sides share.",
    ]
    if not target:
        basis["not_checked"].append("Whether any JetPack release can load the file.")
    elif not ledger.spec.memory_gb:
        basis["not_checked"].append("Whether the model fits the module's memory. Set `memory_gb`.")
    if precision == "int8":
        basis["not_checked"].append("INT8 output values, beyond being finite and rightly shaped.")
    return basis
