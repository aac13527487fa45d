"""Checks a model that is called in a loop, and carries state from one call to the next."""

from qualify import Export, Plan, not_applicable


def test_carried_state(export: Export, qualify_plan: Plan) -> None:
    """After each step, every carried value has PyTorch's shape."""
    if not export.assert_state_shapes(qualify_plan.cases("ragged", "few-long")):
        not_applicable("the task has nothing `carried`")


def test_profile_corners(export: Export, qualify_plan: Plan) -> None:
    """The least and the greatest shapes of the engine's profile are shapes that the file runs."""
    if not export.assert_profile_runs(qualify_plan.cases("ragged")[0]):
        not_applicable("without a loop, the corners of `axes` are those of the profile")
