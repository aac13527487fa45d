"""Checks parity: the file's outputs are PyTorch's, within a limit, wherever there is no padding."""

import pytest

from qualify import Candidate, Export, Plan, not_applicable


@pytest.mark.parametrize(
    "group", ["ragged", "samples", pytest.param("content", marks=pytest.mark.more_cases)]
)
def test_parity(export: Export, qualify_plan: Plan, group: str) -> None:
    """Every output matches PyTorch at every valid position."""
    cases = qualify_plan.cases(group)
    if not cases:
        not_applicable("the task has no such inputs")
    for case in cases:
        export.compare(case).assert_parity()


def test_rare_tokens(export: Export, qualify_plan: Plan, qualify_file: Candidate) -> None:
    """Any token whose embedding differs from the checkpoint's still gives PyTorch's outputs."""
    tokens = qualify_file.stale_tokens()
    if tokens is None:
        not_applicable("there is no table of tokens to compare")
    for case in qualify_plan.token_cases(tokens):
        export.compare(case).assert_parity()
