from qualify.errors import Failure, require_none
from qualify.trial.trial import Trial
from qualify.trial.weights import missing_weights


def test_no_weight_is_missing(_trial: Trial) -> None:
    """Parity cannot see a fresh head, because both sides would share it."""
    seeded, missing = missing_weights(_trial.reference)
    _trial.record(untrained=seeded)
    if seeded:
        _trial.caveat(
            f"Untrained weights were seeded: {', '.join(seeded)}. This tests the export, but "
            "its predictions mean nothing; pass a trained model with --checkpoint."
        )
    require_none(
        "The checkpoint lacks weights that inference uses. Give the trained checkpoint, or name "
        f"them in {_trial.spec.where('untrained')}",
        missing,
    )


def test_reference_is_deterministic(_trial: Trial) -> None:
    """PyTorch gives the same outputs twice."""
    error = _trial.reference.facts.repeat_error
    if error:
        advice = "Something in the model stays random after eval(), such as F.dropout(x, p)."
        raise Failure(f"Two PyTorch runs on one batch differ by {error:.3g}", [advice])
