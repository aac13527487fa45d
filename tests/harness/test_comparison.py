"""The comparison that the host and the device share."""

from unittest.mock import Mock
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from rules import rule_of

from qualify.comparison.case_run import CaseRun, CaseRunner
from qualify.comparison.evaluator import Evaluator
from qualify.portable import junit
from qualify.portable.judge.agreement import Agreement
from qualify.portable.judge.compare import compare
from qualify.portable.judge.constants import NOISE_MARGIN
from qualify.portable.judge.policy import FP16, FP32
from qualify.portable.judge.rule import Expectation
from qualify.portable.replay import saved_cases
from qualify.portable.replay.plan import SavedCase

LOGITS = arrays(np.float32, (3, 4), elements=st.floats(-100, 100, width=32))


def judged(wanted, got, decision="argmax", valid=True):
    rule = rule_of(decision, atol=1e-3, rtol=1e-3, cosine=0.999, agreement=0.9)
    expectation = Expectation({"y": np.array(wanted)}, {"y": np.array(valid)})
    return compare(expectation, {"y": np.array(got)}, {"y": rule})


@given(LOGITS, st.integers(0, 11), st.sampled_from([np.nan, np.inf, -np.inf, 1e3]))
def test_one_wrong_value_fails_unless_it_is_padding(wanted, at, wrong):
    got, valid = wanted.copy(), np.ones(wanted.shape, bool)
    got.flat[at], valid.flat[at] = wrong, False
    assert not judged(wanted, wanted).fault
    assert f"y[{at // 4}, {at % 4}]" in judged(wanted, got).worst.summary
    assert judged(wanted, got).fault
    padded = judged(wanted, got, valid=valid)
    assert not padded.fault and not padded.agreement.flips


def test_missing_or_misshapen_output_fails():
    rules = {"y": rule_of("none")}
    assert compare(Expectation({"y": np.ones((1, 2))}, {}), {}, rules).fault == "shape"
    assert judged([[1.0, 1.0]] * 2, [[1.0, 1.0]]).fault == "shape"


@pytest.mark.parametrize(
    ("decision", "wanted", "got", "ties", "flips"),
    [
        ("argmax", [[1, 1.0001]], [[1.0001, 1]], 1, 0),
        ("argmax", [[1, 2.0]], [[2, 1.0]], 0, 1),
        ("threshold", [[1e-5, 1]], [[-1e-5, -1]], 1, 1),
        ("ranking", [[1.0], [2.0], [2.0001]], [[3.0], [2.0001], [2.0]], 1, 1),
        ("cosine", [[1, 0.0], [0, 0]], [[0, 1.0], [0, 0]], 0, 1),
        ("top-terms", [[1e-5, 2, 3]], [[0, 0, 3.0]], 1, 1),
    ],
)
def test_ties_are_counted_apart_from_flips(decision, wanted, got, ties, flips):
    agreement = judged(wanted, got, decision).agreement
    assert (agreement.ties, agreement.flips) == (ties, flips)


def test_transcripts_ignore_repeats_and_blanks():
    spoken, same, other = (
        np.eye(3)[[frames]] for frames in ([1, 1, 0, 2], [1, 0, 2, 2], [1, 0, 1, 2])
    )
    assert judged(spoken, same, "ctc").agreement.equal_transcripts == 1
    assert judged(spoken, other, "ctc").agreement.equal_transcripts == 0


@pytest.mark.parametrize(("extra", "fault"), [(1e-5, ""), (0.5, "value")])
def test_sparse_terms_are_matched_by_id(extra, fault):
    rules = {"w": rule_of("top-terms", settings={"ids": "i"})}
    expectation = Expectation({"i": np.array([4, 9]), "w": np.array([1.0, 2.0])}, {})
    actual = {"i": np.array([9, 700, 4]), "w": np.array([2.0, extra, 1.0])}
    assert compare(expectation, actual, rules).fault == fault


def one(rule, wanted, got):
    return compare(Expectation({"y": np.float32(wanted)}, {}), {"y": np.float32(got)}, {"y": rule})


def test_wrong_direction_fails_its_case_although_each_value_is_within_its_limit():
    rule = rule_of("cosine", FP16)
    assert one(rule, [[0.06, 0.0]], [[0.06, 0.03]]).fault == "decision"
    assert not one(rule, [[0.06, 0.0]], [[0.06, 0.001]]).fault


@pytest.mark.parametrize(
    ("got", "fault", "judged"), [(1.03, "", True), (4.7, "", False), (60.0, "value", True)]
)
def test_noise_widens_a_limit_only_up_to_its_ceiling(got, fault, judged):
    question = Evaluator(Mock(policy=FP32), None, {"y": rule_of("none")}, {})
    expectation = Expectation({"y": np.float32([[1.0]])}, {})
    trial = CaseRun.of(question, None, expectation, {"y": np.float32([[got]])})
    reference = Mock()
    reference.runs.jittered.return_value = {"y": np.float32([[1 + 47 / NOISE_MARGIN]])}
    result = CaseRunner(question, reference, picks=False, profiles={})._allowing_noise(trial).result
    assert (result.fault, result.judged) == (fault, judged)
    assert result.error < 3.7 + 60 * bool(fault)


def test_no_decisions_have_no_rate():
    agreement = one(rule_of("ranking"), [[1.0]], [[1.0]]).agreement
    assert (agreement.total, agreement.rate, str(agreement)) == (0, None, "-")


def test_mask_that_fp16_cannot_hold_agrees_only_in_fp16():
    wanted, got = [[1.0, -1e9]], [[1.0, -np.inf]]
    assert not one(rule_of("argmax", FP16), wanted, got).fault
    assert one(rule_of("argmax"), wanted, got).fault
    assert one(rule_of("argmax"), [[1.0, np.inf]], got).fault


def test_wilson_interval():
    assert Agreement(total=100, flips=5).interval(100) == pytest.approx((0.8882, 0.9785), abs=1e-4)


def test_large_output_is_thinned_for_the_bundle_and_keeps_its_last_position(tmp_path):
    output = np.random.default_rng(0).random((2, 300, 5000), np.float32)
    rules = {"y": rule_of("argmax")}
    blob = saved_cases.pack({"x": np.ones(2)}, Expectation({"y": output}, {}), rules)
    (tmp_path / "case.npz").write_bytes(blob)
    expectation = saved_cases.unpack(tmp_path, SavedCase("case.npz", "", {}))[1]
    assert len(blob) < output.nbytes / 30
    assert not compare(expectation, {"y": output}, rules).fault
    output[-1, -1, 0] += 1
    assert compare(expectation, {"y": output}, rules).fault


@given(st.text(st.characters()))
def test_any_text_stays_text_in_junit(text):
    check = junit.Check("c", text, "failure", f"<{text}>")
    xml = junit.render(junit.Suite(text, [check], "rejected", [text], [text]))
    failure = ElementTree.fromstring(xml).find(".//failure")
    assert failure.text == failure.get("message") == junit.printable(f"<{text}>")
