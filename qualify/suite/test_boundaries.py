"""Checks parity with PyTorch at the shapes where exports most often go wrong."""

import pytest

from qualify import Export, Plan, not_applicable

CORNERS = ("few-short", "many-short", "few-long", "many-long")
SIZES = ("batch-sizes", "shortest", "config", "multiples-of-32", "other-multiples", "spread")


@pytest.mark.more_cases
@pytest.mark.parametrize("group", [*CORNERS, *SIZES, "padding"])
def test_boundary(export: Export, qualify_plan: Plan, group: str) -> None:
    """Parity at the corners of `axes` and at the special sizes, which a sweep seldom draws."""
    cases = qualify_plan.cases(group)
    if not cases:
        not_applicable("`axes` gives no such shapes")
    for case in cases:
        export.compare(case).assert_parity()


def test_error_is_level_across_the_window(export: Export) -> None:
    """Where attention has a window, crossing its edge does not make the error jump."""
    if not export.assert_level_across_windows():
        not_applicable("it needs a graph in FP32, and attention with a window")
