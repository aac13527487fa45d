from qualify import Export
from qualify.trial.trial import Trial


def test_saved_case(export: Export, _trial: Trial) -> None:
    """Parity on the case that --case names. It is collected only with that option."""
    assert _trial.context.saved_case is not None
    export.compare(_trial.context.saved_case).assert_parity()
