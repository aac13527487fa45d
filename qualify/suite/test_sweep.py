"""Checks parity with PyTorch on cases that are drawn at random, from a fixed seed."""

import pytest

from qualify import Export, Plan

pytestmark = pytest.mark.more_cases


def test_sweep(export: Export, qualify_plan: Plan) -> None:
    """Parity on the batch sizes, lengths, padding and content that hypothesis draws."""
    if smallest := qualify_plan.sweep(export.fails):
        export.compare(smallest).assert_parity()


def test_content_sweep(export: Export) -> None:
    """Parity on new rows, until the file has been judged on enough distinct inputs."""
    if failing := export.sweep_content():
        export.compare(failing).assert_parity()
