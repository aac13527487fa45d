"""The host's verdict: a pure function of the evidence."""

from collections.abc import Iterator
from itertools import islice

from qualify.evidence import Criteria, Evidence, FileUnderTest, Gap, OneWayBranch, RequiredPath
from qualify.portable.arrays import describe_shape
from qualify.portable.judge.verdict import (
    Requirement,
    UnmetRequirement,
    Verdict,
    decide,
    unmet_by_test,
)
from qualify.portable.replay.plan import SavedCase
from qualify.report.inputs import count_inputs

_LISTED = 3


def verdict_on(evidence: Evidence) -> Verdict:
    return decide(_unmet_requirements(evidence))


def _unmet_requirements(evidence: Evidence) -> Iterator[UnmetRequirement]:
    yield from _tests_with("failure", evidence)
    # A test may ask for a case and never look at it.
    for result in islice((r for r in evidence.results if r.fault and r.inside), _LISTED):
        where = f"{result.where} ({result.group})"
        yield UnmetRequirement(
            Requirement.CASES, f"the file fails at {where}: {result.worst.summary}"
        )
    if criteria := evidence.last(Criteria):
        yield from criteria.unmet_requirements(evidence.results)
    yield from (UnmetRequirement(Requirement.WHOLE_RUN, text) for text in _gaps(evidence))
    yield from (_tests_with("error", evidence) or _tests_with("skipped", evidence))[:_LISTED]
    yield from (UnmetRequirement(Requirement.EVIDENCE, text) for text in _unproven(evidence))


def _short(test: str) -> str:
    return test.rpartition("::")[2]


def _tests_with(outcome: str, evidence: Evidence) -> list[UnmetRequirement]:
    """The tests with this outcome. Of those that share a cause, only the first is listed."""
    tests = [test for test in evidence.tests if test.outcome == outcome]
    prefix = "skipped " if outcome == "skipped" else ""
    unmet = []
    for test in [test for test in tests if not test.told_before] or tests:
        title = test.message.partition("\n")[0]
        unmet.append(unmet_by_test(outcome, f"{prefix}{_short(test.id)}: {title}"))
    return unmet


def _gaps(evidence: Evidence) -> Iterator[str]:
    """The reasons why the run was not whole."""
    yield from (gap.text for gap in evidence.all(Gap))
    if len({str(file.hashes) for file in evidence.all(FileUnderTest)}) > 1:
        yield "workers tested different copies of the file"
    tests = evidence.tests
    if unrun := [test.id for test in tests if test.outcome == "unfinished" or not test.torn_down]:
        yield f"{len(unrun)} of {len(tests)} tests did not run, first {_short(unrun[0])}"


def _unproven(evidence: Evidence) -> Iterator[str]:
    """The evidence that `qualified` needs and the run lacks. Having no failure is not enough."""
    judged = [result for result in evidence.results if result.inside and result.judged]
    criteria = evidence.last(Criteria)
    samples = sum(result.shape["batch"] for result in evidence.results if result.sample)
    proofs = {
        "a test that passed": any(test.outcome == "passed" for test in evidence.tests),
        "the file's hash": evidence.last(FileUnderTest),
        "the limits": criteria,
        "a result inside `axes`": judged,
        "every sample": not criteria or samples >= criteria.plan.samples,
        "a case for the replay": evidence.last(SavedCase),
    }
    yield from (f"the run gave no evidence of {what}" for what, seen in proofs.items() if not seen)
    for branch in evidence.all(OneWayBranch):
        if not any(branch.place in result.turns for result in judged):
            yield (
                f"{branch.place} branches on the input's values, which an export freezes, and no "
                "case went the other way. Add an input that does to `samples` or a regression "
                f'test, or, if there can be none, write waived_branches = ["{branch.place}"]'
            )
    yield from islice(_paths_not_run(evidence), _LISTED)
    yield from _too_few_inputs(evidence)


def _paths_not_run(evidence: Evidence) -> Iterator[str]:
    judged = [result.shape for result in evidence.results if result.judged]
    for path in evidence.all(RequiredPath):
        if path.shape not in judged:
            start = describe_shape(path.shape)
            why = "is too large to run unasked" if path.too_large else "could not be judged"
            yield (
                f"the model takes a path of its own at {start}, which {why}. Compare "
                f"Case({path.shape}) in a regression test, narrow `axes`, or write "
                f'waived_paths = ["{start}"]'
            )


def _too_few_inputs(evidence: Evidence) -> Iterator[str]:
    file, count = evidence.last(FileUnderTest), count_inputs(evidence)
    if file and count < file.policy.min_inputs:
        fix = (
            "Give more `samples` or more calls to qualify.check, "
            "or have a task's generate() draw each row from its `rng`"
        )
        if count:
            fix += f". If the model has no more, write tolerance = {{ min_inputs = {count} }}"
        yield (
            f"the file was judged on {count} distinct inputs that it was not made from, and it "
            f"takes {file.policy.min_inputs}. {fix}"
        )
