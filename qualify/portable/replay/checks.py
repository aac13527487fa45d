"""The replay's checks. They run in a child process, because a runtime can abort."""

from __future__ import annotations

import math
import platform
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Iterator

import numpy as np

from .. import answers
from ..arrays import Arrays
from ..judge.agreement import Agreement
from ..judge.compare import compare
from ..judge.pooled import unmet_requirements
from ..judge.result import Result
from ..judge.steps import located
from ..judge.verdict import decide
from ..junit import Check
from ..modules import MODULES
from ..runners.runner import MachineFault, Runners, RuntimeFault
from .backends import Job, Native, OnnxRuntime, check, open_backend
from .plan import ReplayPlan, SavedCase
from .report import Latency
from .saved_cases import unpack

_TIMED_RUNS = 30
_WARM_UP_SECONDS = 0.2  # As trtexec does, because an idle GPU's clocks are low.
_SECONDS_A_SHAPE = 5  # For the shapes that no budget rests on.


def run_checks(job: Job) -> Iterator[Check]:
    job.report["versions"] = {"python": platform.python_version(), "numpy": np.__version__}
    try:
        backend = open_backend(job)
    except RuntimeFault as fault:
        outcome = "error" if isinstance(fault, MachineFault) else "failure"
        yield Check("replay", "load", outcome, str(fault))
        return
    yield check("load")
    ready = backend.after_load()
    yield ready
    if ready.message:
        return
    failed = False
    for result in _cases(job, backend):
        failed = failed or bool(result.message)
        yield result
    if not failed:
        yield _latency(job, backend.runners)
    yield _memory(job, backend.gpu_bytes())
    yield from backend.after_last_run()


def _cases(job: Job, backend: Native | OnnxRuntime) -> Iterator[Check]:
    plan, results, has_run = job.plan, [], False
    said: dict[str, Any] = {}
    for case in plan.cases:
        inputs, expectation, live = unpack(job.bundle, case)
        started = time.perf_counter()
        try:
            outputs = plan.script.run(backend.runners, inputs)
            result = compare(expectation, outputs, plan.rules)
            if case.rows and result.worst.measured:
                found = _answers(plan, backend.runners, case, inputs, outputs, live)
                said.update(zip((row[0] for row in case.rows), found))
            result = located(result, plan.script.place) if plan.script.loops else result
        except RuntimeFault as fault:
            result = Result.of_crash(str(fault))
        result = replace(result, shape=case.shape, sample=case.sample, group=case.group)
        results.append(result)
        job.report["worst_error"] = max(job.report.get("worst_error", 0.0), result.error)
        flips = result.agreement.flipped[:1] if result.fault == "value" else []
        problem = "; ".join([f"{result.where}: {result.worst.summary}", *map(str, flips)])
        seconds = time.perf_counter() - started
        yield check(f"case[{Path(case.file).stem}]", problem if result.fault else "", seconds)
        if not has_run and result.fault != "crash":
            has_run = True
            yield from backend.after_first_run()
    job.report["answers"] = said
    job.report["agreement"] = str(Agreement.over(result.agreement for result in results))
    short = list(unmet_requirements(results, plan.rules, plan.samples))
    whole = check("agreement", "; ".join(" ".join([f"{s.title}.", *s.facts]) for s in short))
    yield replace(whole, outcome="error") if decide(short).name == "incomplete" else whole


def _answers(
    plan: ReplayPlan,
    runners: Runners,
    case: SavedCase,
    inputs: Arrays,
    outputs: Arrays,
    live: Arrays,
) -> list[Any]:
    """For `qualify verify`, which works out the engine's own metrics."""
    if plan.script.decoding:
        return plan.script.generate(runners, inputs)
    contexts = [row[1] for row in case.rows]
    return answers.read(plan.kind or "", plan.rules, outputs, live, contexts)


def _timed(
    job: Job, runners: Runners, case: SavedCase, seconds: float, warm_up: float = 0
) -> Latency:
    inputs, script = unpack(job.bundle, case)[0], job.plan.script

    def once() -> list[float]:
        """The time of each step. The first includes any encoder's."""
        marks = [time.perf_counter()]
        marks += (time.perf_counter() for call in script.calls(runners, inputs) if call.step >= 0)
        return np.diff(marks).tolist()

    def percentiles(times: list[float]) -> dict[str, float]:
        return {f"p{p}": round(float(np.percentile(times, p)) * 1000, 3) for p in (50, 90, 95, 99)}

    warm = time.perf_counter() + warm_up
    once()  # The first run at a new shape also pays for the change.
    while time.perf_counter() < warm:
        once()
    runs: list[list[float]] = []
    while len(runs) < _TIMED_RUNS and sum(map(sum, runs)) < seconds:
        runs.append(once())
    first, later = [run[0] for run in runs], [each for run in runs for each in run[1:]]
    ms, first_ms = percentiles(later or first), percentiles(first) if script.loops else {}
    return {"shape": case.shape, "runs": len(runs), "ms": ms, "first_ms": first_ms}


def _latency(job: Job, runners: Runners) -> Check:
    timed = partial(_timed, job, runners)
    cases = job.plan.cases
    by_size = sorted(cases, key=lambda case: np.prod([*case.shape.values()], dtype=float))
    try:
        sample = next((case for case in cases if case.sample), cases[0])
        typical = timed(sample, np.inf, _WARM_UP_SECONDS)
        smallest, largest = (timed(by_size[end], _SECONDS_A_SHAPE) for end in (0, -1))
    except RuntimeFault as fault:
        return check("latency_ms", str(fault))
    job.report["latencies"] = {"smallest": smallest, "typical": typical, "largest": largest}
    job.report["latency_ms"], job.report["latency_shape"] = typical["ms"], typical["shape"]
    return _within(job, "latency_ms", typical["ms"]["p95"], "p95 latency is {} ms")


def _memory(job: Job, gpu_bytes: int) -> Check:
    """The peak of the process and its engines. `gpu_bytes` is 0 if the runtime does not tell."""
    import resource

    unit = 2**20 if platform.system() == "Darwin" else 2**10
    # Not the children's: they built the engine.
    resident = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit)
    on_gpu = job.report["gpu_memory_mb"] = math.ceil(gpu_bytes / 2**20)
    module = MODULES.get(job.module or "")
    if module is None or module.chip.gpu_memory_is_resident:
        peak = max(resident, on_gpu)
    else:
        peak = resident + on_gpu
        if not on_gpu and job.report["provider"] != "cpu" and "memory_mb" in _budget(job):
            text = f"onnxruntime's GPU memory cannot be measured on {module.name}."
            return Check("replay", "memory_mb", "error", f"{text} Use --runtime tensorrt.")
    job.report["peak_memory_mb"] = peak
    return _within(job, "memory_mb", peak, "peak memory is {} MB")


def _budget(job: Job) -> dict[str, float]:
    return job.plan.budget_on(job.module)


def _within(job: Job, key: str, value: float, sentence: str) -> Check:
    budget = _budget(job).get(key)
    over = budget is not None and value > budget
    return check(key, f"{sentence.format(value)}; budget.{key} is {budget:g}" if over else "")
