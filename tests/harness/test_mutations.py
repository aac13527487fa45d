"""Any harmful change to a healthy graph is rejected, and no harmless one is."""

import pytest
import small_tasks
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from in_process import judge

pytestmark = pytest.mark.slow

KINDS = ("argmax", "threshold", "ranking", "cosine", "top-terms", "ctc", "none")
PRECISIONS = ("fp32", "fp16", "int8")
NESTED = {"suppress_health_check": [HealthCheck.nested_given]}  # The suite has its own sweep.


def from_length(least, change):
    return lambda y, x: torch.where(torch._shape_as_tensor(x)[1] >= least, change(y), y)


def swapped(first, second):
    def change(y, x):
        order = list(range(y.shape[-1]))
        order[first], order[second] = second, first
        return y[..., order]

    return change


def harms(kind):
    factors = st.floats(0.3, 0.8) | st.floats(1.25, 4) | st.sampled_from([-1.0, 0.0])
    lengths = st.integers(32, 70)  # The samples are shorter.
    harmful = [
        factors.map(lambda factor: {"after": lambda y, x: y * factor}),
        lengths.map(lambda least: {"after": from_length(least, lambda y: y * 0)}),
        lengths.map(lambda least: {"after": from_length(least, lambda y: -y)}),
        lengths.map(lambda most: {"before": lambda x: x * (torch.ones_like(x).cumsum(1) <= most)}),
    ]
    pairs = st.lists(st.integers(0, 5), min_size=2, max_size=2, unique=True)
    return st.one_of(*harmful, *[pairs.map(lambda p: {"after": swapped(*p)})] * (kind != "ranking"))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("mutations")


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=4, **NESTED)
@given(data=st.data())
def test_harmful_change_is_rejected(root, kind, precision, data):
    keys = small_tasks.entry(root, kind, precision, **data.draw(harms(kind)))
    assert judge(root, **keys).verdict == "rejected"


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=2, **NESTED)
@given(turns=st.integers(0, 5), rename=st.booleans())
def test_harmless_change_qualifies(root, kind, precision, turns, rename):
    def there_and_back(y, x):
        return y.flip(0).roll(turns, -1).flip(0).roll(-turns, -1)

    found = judge(root, **small_tasks.entry(root, kind, precision, there_and_back, rename=rename))
    assert found.verdict == "qualified", found.told
