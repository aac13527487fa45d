import pytest

from qualify import Export, Plan, not_applicable

pytestmark = pytest.mark.more_cases


def test_regimes(export: Export, qualify_plan: Plan) -> None:
    """Parity on every path that sizes choose through the model, and where the paths meet."""
    for case in qualify_plan.cases("regimes") or not_applicable(
        "paths are not read at smoke depth, or for a loop"
    ):
        export.compare(case).assert_parity()
    for case in qualify_plan.cases("device-only"):
        export.leave_to_device(case)


def test_branches_on_values(export: Export, qualify_plan: Plan) -> None:
    """Where PyTorch's code looks at the input's values, parity on each way that it can go."""
    for case in qualify_plan.cases("branches") or not_applicable("no input turns a branch"):
        export.compare(case).assert_parity()
