"""Checks for faults that show only when many cases are taken together."""

import pytest

from qualify import Export, Plan


@pytest.mark.more_cases
def test_all_results_together(export: Export, qualify_plan: Plan) -> None:
    """No output is dead, or a little too large or small throughout, though each case passes."""
    for case in qualify_plan.cases("ragged", "batch-sizes"):
        export.compare(case).assert_parity()
    export.assert_right_on_the_whole()
