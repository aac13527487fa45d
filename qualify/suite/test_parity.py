import pytest

from qualify import Export
from qualify.trial.inspections import stale_token_cases
from qualify.trial.trial import Trial


@pytest.mark.parametrize("group", ["ragged", "samples", "content"])
def test_parity(export: Export, _trial: Trial, group: str) -> None:
    """Every output matches PyTorch at every valid position."""
    for case in _trial.cases(group):
        export.compare(case).assert_parity()


def test_rare_tokens(export: Export, _trial: Trial) -> None:
    """Any token whose embedding differs from the checkpoint's still gives PyTorch's outputs."""
    for case in stale_token_cases(_trial):
        export.compare(case).assert_parity()
