import pytest

from qualify import Export
from qualify.cases.boundaries import CORNERS, LENGTHS
from qualify.errors import require_none
from qualify.trial.agreement import MISMATCH
from qualify.trial.inspections import window_steps
from qualify.trial.trial import Trial


@pytest.mark.parametrize("group", [*CORNERS, "batch-sizes", *LENGTHS, "padding"])
def test_boundary(export: Export, _trial: Trial, group: str) -> None:
    """Parity at the corners of `axes` and at the special sizes, which a sweep seldom draws."""
    for case in _trial.cases(group):
        export.compare(case).assert_parity()


def test_error_is_level_across_the_window(_trial: Trial) -> None:
    """Where attention has a window, crossing its edge does not make the error jump."""
    require_none("The error jumps at the attention window", window_steps(_trial), cause=MISMATCH)
