"""The replay's checks: that the model loads, matches PyTorch, and keeps to its budget.

They run in a child process, because a runtime can abort. Each yields a `Check` as soon as it is
done, and adds what it measured to `job.report`.
"""

from __future__ import annotations

import math
import platform
import time
from dataclasses import replace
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
from ..runners.script import Script
from .backends import Backend, Job, check, open_backend
from .plan import ReplayPlan, SavedCase
from .report import Latency
from .saved_cases import unpack

_TIMED_RUNS = 30
_WARM_UP_SECONDS = 0.2  # As trtexec does, because an idle GPU's clocks are low.
_SECONDS_A_SHAPE = 5  # The most time for timing a shape that no budget rests on.
_PERCENTILES = (50, 90, 95, 99)


def run_checks(job: Job) -> Iterator[Check]:
    """Yield the result of each check in turn. If the model cannot be loaded, no more follow."""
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
    if ready.message:  # Only a check that did not pass has one.
        return
    failed = False
    for result in _check_cases(job, backend):
        if result.message:
            failed = True
        yield result
    if not failed:
        yield _check_latency(job, backend.runners)
    yield _check_memory(job, backend.gpu_bytes())
    yield from backend.after_last_run()


def _check_cases(job: Job, backend: Backend) -> Iterator[Check]:
    """Yield a check for each saved case, and then one for all of them together."""
    plan = job.plan
    results = []
    answers_by_sample: dict[str, Any] = {}
    has_run = False
    for case in plan.cases:
        inputs, expectation, unpadded = unpack(job.bundle, case)
        started = time.perf_counter()
        try:
            outputs = plan.script.run(backend.runners, inputs)
            result = compare(expectation, outputs, plan.rules)
            if case.rows and result.worst.measured:
                case_answers = _answers(plan, backend.runners, case, inputs, outputs, unpadded)
                answers_by_sample.update(case_answers)
            if plan.script.loops:
                # Name the step and the file at which it first differs.
                result = located(result, plan.script.place)
        except RuntimeFault as fault:
            result = Result.of_crash(str(fault))
        result = replace(result, shape=case.shape, sample=case.sample, group=case.group)
        results.append(result)
        job.report["worst_error"] = max(job.report.get("worst_error", 0.0), result.error)
        problem = _describe_fault(result)
        yield check(f"case[{Path(case.file).stem}]", problem, time.perf_counter() - started)
        if not has_run and result.fault != "crash":
            has_run = True
            yield from backend.after_first_run()
    job.report["answers"] = answers_by_sample
    job.report["agreement"] = str(Agreement.over(result.agreement for result in results))
    yield _check_all_cases_together(plan, results)


def _describe_fault(result: Result) -> str:
    """Return what is wrong with a case, or an empty string if it passed."""
    if not result.fault:
        return ""
    problem = f"{result.where}: {result.worst.summary}"
    if result.fault == "value" and (flips := result.agreement.flipped):
        problem += f"; {flips[0]}"
    return problem


def _check_all_cases_together(plan: ReplayPlan, results: list[Result]) -> Check:
    """Return the check on what no single case shows, such as the rate of agreement."""
    all_unmet = list(unmet_requirements(results, plan.rules, plan.samples))
    problems = [" ".join([f"{unmet.title}.", *unmet.facts]) for unmet in all_unmet]
    result = check("agreement", "; ".join(problems))
    if decide(all_unmet).name == "incomplete":  # Too little evidence is no failure of the engine.
        return replace(result, outcome="error")
    return result


def _answers(
    plan: ReplayPlan,
    runners: Runners,
    case: SavedCase,
    inputs: Arrays,
    outputs: Arrays,
    unpadded: Arrays,
) -> dict[str, Any]:
    """Return the answer to each labelled sample of a case, by the sample's id.

    `qualify verify` works out the engine's own metrics from them.
    """
    sample_ids = [sample_id for sample_id, _ in case.rows]
    if plan.script.decoding:
        return dict(zip(sample_ids, plan.script.generate(runners, inputs)))
    # A context puts an output in its label's terms. It holds a picture's size, for example.
    contexts = [context for _, context in case.rows]
    by_row = answers.read(plan.kind or "", plan.rules, outputs, unpadded, contexts)
    return dict(zip(sample_ids, by_row))


def _check_latency(job: Job, runners: Runners) -> Check:
    """Time a typical case, the smallest and the largest. The budget is on the typical one."""
    cases = job.plan.cases
    by_size = sorted(cases, key=lambda case: np.prod([*case.shape.values()], dtype=float))
    typical_case = next((case for case in cases if case.sample), cases[0])
    try:
        typical = _measure_latency(job, runners, typical_case, np.inf, _WARM_UP_SECONDS)
        smallest = _measure_latency(job, runners, by_size[0], _SECONDS_A_SHAPE)
        largest = _measure_latency(job, runners, by_size[-1], _SECONDS_A_SHAPE)
    except RuntimeFault as fault:
        return check("latency_ms", str(fault))
    job.report["latencies"] = {"smallest": smallest, "typical": typical, "largest": largest}
    job.report["latency_ms"] = typical["ms"]
    job.report["latency_shape"] = typical["shape"]
    p95 = typical["ms"]["p95"]
    return _check_budget(job, "latency_ms", p95, f"p95 latency is {p95} ms")


def _measure_latency(
    job: Job, runners: Runners, case: SavedCase, most_seconds: float, warm_up_seconds: float = 0
) -> Latency:
    """Return a case's latency over a fixed number of runs, or as many as `most_seconds` allow."""
    inputs, _, _ = unpack(job.bundle, case)
    script = job.plan.script
    warm_at = time.perf_counter() + warm_up_seconds
    _time_steps(script, runners, inputs)  # The first run at a new shape also pays for the change.
    while time.perf_counter() < warm_at:
        _time_steps(script, runners, inputs)
    runs: list[list[float]] = []
    while len(runs) < _TIMED_RUNS and sum(map(sum, runs)) < most_seconds:
        runs.append(_time_steps(script, runners, inputs))
    first_steps = [run[0] for run in runs]
    later_steps = [seconds for run in runs for seconds in run[1:]]
    return {
        "shape": case.shape,
        "runs": len(runs),
        # A loop's first step reads the whole prompt, so it is reported apart.
        "ms": _percentiles_in_ms(later_steps or first_steps),
        "first_ms": _percentiles_in_ms(first_steps) if script.loops else {},
    }


def _time_steps(script: Script, runners: Runners, inputs: Arrays) -> list[float]:
    """Run a case once, and return the seconds of each step. The first includes any encoder's."""
    times = [time.perf_counter()]
    for call in script.calls(runners, inputs):
        if call.step >= 0:  # An encoder's call comes before step 0.
            times.append(time.perf_counter())
    return np.diff(times).tolist()


def _percentiles_in_ms(seconds: list[float]) -> dict[str, float]:
    return {f"p{p}": round(float(np.percentile(seconds, p)) * 1000, 3) for p in _PERCENTILES}


def _check_memory(job: Job, gpu_bytes: int) -> Check:
    """Check the peak memory of this process and its engines against the budget.

    `gpu_bytes` is 0 if the runtime does not tell.
    """
    import resource

    # macOS counts in bytes, and Linux in kilobytes.
    units_a_megabyte = 2**20 if platform.system() == "Darwin" else 2**10
    # This leaves out the child processes, which only built the engine.
    resident_mb = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_a_megabyte)
    gpu_mb = math.ceil(gpu_bytes / 2**20)
    job.report["gpu_memory_mb"] = gpu_mb
    module = MODULES.get(job.module or "")
    if module is None or module.chip.gpu_memory_is_resident:
        peak_mb = max(resident_mb, gpu_mb)
    else:
        peak_mb = resident_mb + gpu_mb
        gpu_memory_is_unknown = not gpu_mb and job.report["provider"] != "cpu"
        if gpu_memory_is_unknown and "memory_mb" in job.plan.budget_on(job.module):
            text = f"onnxruntime's GPU memory cannot be measured on {module.name}."
            return Check("replay", "memory_mb", "error", f"{text} Use --runtime tensorrt.")
    job.report["peak_memory_mb"] = peak_mb
    return _check_budget(job, "memory_mb", peak_mb, f"peak memory is {peak_mb} MB")


def _check_budget(job: Job, key: str, value: float, value_in_words: str) -> Check:
    """Return the check named `key`, which fails if `value` is over the budget of that name."""
    budget = job.plan.budget_on(job.module).get(key)
    if budget is not None and value > budget:
        return check(key, f"{value_in_words}; budget.{key} is {budget:g}")
    return check(key)
