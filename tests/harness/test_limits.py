"""Every limit that can be made bites, at every scale."""

import ast
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qualify.portable import judge
from qualify.portable.judge.compare import compare
from qualify.portable.judge.limit import Noise, UsualError, limit_for
from qualify.portable.judge.policy import FP32, Arithmetic, policy_for
from qualify.portable.judge.pooled import unmet_requirements
from qualify.portable.judge.rule import Expectation, Rule
from qualify.portable.judge.scale import learn_sizes
from qualify.portable.judge.verdict import decide
from qualify.portable.replay.plan import SavedCase
from qualify.portable.replay.saved_cases import pack, unpack
from qualify.reference.rules import with_sample_statistics

ROWS = 64
HARMS = {
    "zeros": lambda y: y * 0,
    "negated": lambda y: -y,
    "halved": lambda y: y / 2,
    "constant": lambda y: y * 0 + y.mean(axis=0),
    "another row's": lambda y: np.roll(y, 1, axis=0),
    "dead channel": lambda y: y * (np.arange(y.shape[-1]) > 0),
}
ANY_ERROR = st.floats(0, 1e6)
POLICIES = st.builds(
    lambda *given: policy_for([Arithmetic(*given)]),
    st.just(0) | st.integers(0, 10_000),
    st.booleans(),
    st.just(0),
    st.booleans(),
)
ALLOWANCES = st.fixed_dictionaries(
    {
        "noise": st.none() | st.builds(Noise, ANY_ERROR, ANY_ERROR),
        "on_samples": st.none() | st.builds(UsualError, ANY_ERROR, ANY_ERROR),
        "unusual": st.booleans(),
        "by_rate": st.booleans(),
    }
)
SCALES = st.integers(-12, 12).map(lambda power: 10.0**power)


def outputs(scale, width, smallest=1):
    """The first channel may be far smaller than the others."""
    values = np.random.default_rng(width).standard_normal((ROWS, width)) * scale
    return np.float32(values * np.where(np.arange(width), 1, smallest))


def rule_for(wanted, policy, allowances, decision="none"):
    sizes = learn_sizes([(wanted[:12], np.ones(wanted[:12].shape, bool))], [False, True])
    rule = Rule(decision, sizes, policy, limit_for(policy, sizes.typical, **allowances))
    if policy.quantised:
        rule = replace(rule, sizes=sizes.raised_to_median(rule.decider.shares_a_unit))
    return with_sample_statistics("y", rule, [Expectation({"y": wanted}, {})])


def rejects(rule, wanted, got):
    result = compare(Expectation({"y": wanted}, {}), {"y": np.float32(got)}, {"y": rule})
    result = replace(result, shape={"batch": ROWS}, sample=True)
    return (
        bool(result.fault)
        or decide(unmet_requirements([result], {"y": rule}, ROWS)).name == "rejected"
    )


@pytest.mark.parametrize("harm", HARMS)
@given(POLICIES, ALLOWANCES, SCALES, st.sampled_from([2, 6, 40, 384]), st.data())
def test_no_limit_lets_harm_through(harm, policy, allowances, scale, width, data):
    decision = data.draw(st.sampled_from(["none", "argmax", "cosine", "threshold"]))
    wanted = outputs(
        scale, width, data.draw(st.sampled_from([1, 1 / 400 if decision == "none" else 1]))
    )
    rule = rule_for(wanted, policy, allowances, decision)
    assert not rejects(rule, wanted, wanted)
    assert rejects(rule, wanted, HARMS[harm](wanted))


@pytest.mark.parametrize("harm", [name for name in HARMS if name != "dead channel"])
@given(POLICIES, ALLOWANCES, SCALES)
def test_one_harmed_row_fails_its_case(harm, policy, allowances, scale):
    wanted = outputs(scale, 40)
    rule = rule_for(wanted, policy, allowances | {"by_rate": False})
    got, middling = wanted.copy(), np.square(wanted, dtype=float).sum(1).argsort()[ROWS // 2]
    got[middling] = HARMS[harm](wanted)[middling]
    assert compare(Expectation({"y": wanted}, {}), {"y": np.float32(got)}, {"y": rule}).fault


@given(SCALES)
def test_small_channel_of_the_wrong_size_is_seen_beside_large_ones(scale):
    wanted = outputs(scale, 6, 1e-8)
    assert rejects(rule_for(wanted, FP32, {}), wanted, wanted * [1.5, 1, 1, 1, 1, 1])


@pytest.mark.parametrize("harm", ["negated", "halved", "another row's"])
def test_thinned_case_keeps_the_limit_that_it_had(tmp_path, harm):
    wanted = np.random.default_rng(0).standard_normal((3, 400, 256), np.float32)
    policy = policy_for([Arithmetic(quantised=True)])
    sizes = learn_sizes([(wanted, np.ones(wanted.shape, bool))], [False, False, True])
    limits = {"y": limit_for(policy, sizes.typical, on_samples=UsualError(9, 9), unusual=True)}
    rule = Rule("none", sizes, policy, limit_for(policy, sizes.typical))
    rules = {"y": with_sample_statistics("y", rule, [Expectation({"y": wanted}, {})])}
    (tmp_path / "case.npz").write_bytes(pack({}, Expectation({"y": wanted}, {}, limits), rules))
    _, saved, _ = unpack(tmp_path, SavedCase("case.npz", "", {}, limits=limits))
    assert saved.valid["y"].mean() < 0.25 and not compare(saved, {"y": wanted * 1.2}, rules).fault
    assert compare(saved, {"y": HARMS[harm](wanted)}, rules).fault


def _numbers_in(path):
    """The floats in a file. An exponent, such as that of a root, is arithmetic."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    exponents = [node.right for node in nodes if isinstance(getattr(node, "op", None), ast.Pow)]
    floats = (
        node for node in nodes if isinstance(node, ast.Constant) and type(node.value) is float
    )
    return [node for node in floats if node not in exponents]


def test_the_judge_keeps_its_numbers_in_one_module():
    folder = Path(judge.__file__).parent
    strays = [
        f"{path.name}:{node.lineno}"
        for path in folder.rglob("*.py")
        if path.name != "constants.py"
        for node in _numbers_in(path)
        if node.value not in (0, 1)
    ]
    assert not strays
