from qualify import Case, Export
from qualify.cases.sweep import find_failure
from qualify.trial.trial import Trial


def test_sweep(export: Export, _trial: Trial) -> None:
    """Parity on the batch sizes, lengths, padding and content that hypothesis draws."""

    def fails(case: Case) -> bool:
        return bool(_trial.outcome(case, "sweep").measurement.fault)

    context = _trial.context
    smallest = find_failure(_trial.reference.space, context.depth, context.seed, fails)
    if smallest:
        export.compare(*_trial.grouped("sweep", [smallest])).assert_parity()
        raise AssertionError(f"{smallest} failed once and then passed")
