"""Checks parity with PyTorch on every path through the model's code.

An exporter follows only one path through `forward`. A regime is a set of shapes that all take the
same path, such as those with `x.shape[1] > 128`.
"""

import pytest

from qualify import Export, Plan, not_applicable

pytestmark = pytest.mark.more_cases


def test_regimes(export: Export, qualify_plan: Plan) -> None:
    """Parity on every path that sizes choose through the model, and where the paths meet."""
    cases = qualify_plan.cases("regimes")
    if not cases:
        not_applicable("paths are not read at smoke depth, or for a loop")
    for case in cases:
        export.compare(case).assert_parity()
    for case in qualify_plan.cases("device-only"):
        export.leave_to_device(case)


def test_branches_on_values(export: Export, qualify_plan: Plan) -> None:
    """Where PyTorch's code looks at the input's values, parity on each way that it can go."""
    cases = qualify_plan.cases("branches")
    if not cases:
        not_applicable("no input turns a branch")
    for case in cases:
        export.compare(case).assert_parity()
