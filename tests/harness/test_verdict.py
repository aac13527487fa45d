"""The verdict, from evidence alone."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rules import rule_of

from qualify import evidence
from qualify.portable.judge.agreement import Agreement
from qualify.portable.judge.policy import FP32, INT8
from qualify.portable.judge.pooled import unmet_requirements
from qualify.portable.judge.result import Deviation, Result
from qualify.portable.judge.verdict import decide
from qualify.portable.replay.plan import ReplayPlan, SavedCase
from qualify.portable.runners.script import Binding, Script
from qualify.report.verdict import verdict_on

RULES = {"y": rule_of("argmax")}
PLAN = ReplayPlan(Script([Binding({}, {})]), RULES, 1.0, "fp32", {}, "cpu", "", {})
GOOD = Result([Deviation("y", "", "", agreement=Agreement(total=2))], {"batch": 2}, "a", "samples")
GOOD = replace(GOOD, new_inputs=60)
BAD = Result([Deviation("y", "value", "y is wrong")], {"batch": 3}, "b", "regressions")
PASSED = evidence.TestOutcome("test_a", "passed", torn_down=True)
FILE = evidence.FileUnderTest({"model.onnx": "0"}, {}, "", evidence.Origin(), 18, 8, FP32, {}, {})
ENOUGH = (
    PASSED,
    FILE,
    evidence.Criteria({}, "a runner", PLAN),
    GOOD,
    SavedCase("a", "samples", {}),
)


def verdict(*records):
    return verdict_on(evidence.Evidence(records)).name


@pytest.mark.parametrize("absent", ENOUGH, ids=lambda record: type(record).__name__)
def test_each_requirement_needs_positive_evidence(absent):
    assert verdict(*ENOUGH) == "qualified"
    assert verdict(*(record for record in ENOUGH if record is not absent)) == "incomplete"


@given(st.permutations([*ENOUGH, BAD, evidence.Gap("stopped")]))
def test_failed_result_rejects_although_every_test_passed(records):
    assert verdict(*records) == "rejected"


def test_failed_result_outside_the_axes_does_not():
    assert verdict(*ENOUGH, replace(BAD, inside=False)) == "qualified"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (evidence.TestOutcome("test_b", "not-applicable", torn_down=True), "qualified"),
        (evidence.TestOutcome("test_b", "skipped", torn_down=True), "incomplete"),
        (evidence.TestOutcome("test_b", "passed"), "incomplete"),
        (evidence.TestOutcome("test_b", started=False), "incomplete"),
        (evidence.TestOutcome("test_a", "error"), "incomplete"),
        (evidence.TestOutcome("test_a", "failure"), "rejected"),
        (replace(FILE, hashes={"model.onnx": "1"}), "incomplete"),
    ],
)
def test_one_more_record(record, expected):
    assert verdict(*ENOUGH, record) == expected


def test_too_many_unjudged_cases_are_no_evidence():
    unjudged = [
        replace(GOOD, id=n, deviations=[Deviation("y", "", "", judged=False)]) for n in "xy"
    ]
    others = [replace(GOOD, id=str(n)) for n in range(2)]
    assert verdict(*ENOUGH, *others, unjudged[0]) == "qualified"
    assert verdict(*ENOUGH, *others, *unjudged) == "incomplete"


@given(
    rows=st.integers(1, 80),
    flips=st.integers(0, 6),
    each=st.integers(1, 3),
    least=st.integers(1, 60),
)
def test_host_and_device_give_one_verdict(rows, flips, each, least):
    rules = {"y": rule_of("argmax", INT8, min_samples=least)}
    tally = Agreement(rows * each, flips=min(flips, rows))
    result = Result([Deviation("y", "", "", agreement=tally)], {"batch": rows}, "a", sample=True)
    result = replace(result, new_inputs=60)
    criteria = evidence.Criteria({}, "a runner", replace(PLAN, rules=rules, samples=rows))
    on_host = verdict(PASSED, FILE, criteria, result, SavedCase("a", "samples", {}))
    assert on_host == decide(unmet_requirements([result], rules, rows)).name


def test_a_part_of_the_samples_is_not_held_to_the_rate_of_all():
    rules, tally = {"y": rule_of("argmax", INT8)}, Agreement(60, flips=4)
    result = Result([Deviation("y", "", "", agreement=tally)], {"batch": 60}, sample=True)
    found = [decide(unmet_requirements([result], rules, samples)).name for samples in (60, 256)]
    assert found == ["rejected", "qualified"]


def test_branch_is_in_doubt_until_a_case_goes_the_other_way():
    branch = evidence.OneWayBranch("model.py:7")
    for turns, expected in (([], "incomplete"), (["model.py:7"], "qualified")):
        case = replace(GOOD, id="c", turns=turns)
        assert verdict(*ENOUGH, branch, case) == expected


@pytest.mark.parametrize(("ties", "expected"), [(5, "qualified"), (30, "incomplete")])
def test_mostly_ties_are_no_agreement(ties, expected):
    tied = Deviation("y", "", "", agreement=Agreement(40, ties))
    assert verdict(*ENOUGH, replace(GOOD, id="c", deviations=[tied], sample=True)) == expected
