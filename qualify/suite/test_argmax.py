from qualify import Export
from qualify.trial.agreement import judge_samples, require_agreement, total
from qualify.trial.trial import Trial


def test_argmax_on_samples(export: Export, _trial: Trial) -> None:
    """On real inputs the file decides as PyTorch does. A flip within the tolerance is a tie."""
    for case in _trial.cases("samples"):
        export.compare(case)._assert_usable()
    judge_samples(_trial)


def test_argmax_on_ragged_batches(export: Export, _trial: Trial) -> None:
    """Padding changes no row's decision."""
    results = [export.compare(case) for case in _trial.cases("ragged")]
    for result in results:
        result._assert_usable()
    if _trial.graph.precision != "int8":  # INT8 has a rate to meet, which only samples can show.
        require_agreement(_trial, total([result._outcome for result in results]))
